import pytest
import torch

import hwsafe
from hwsafe.conformance import witness
from hwsafe.conformance.harness import (
    MIB,
    capture,
    control,
    environment,
    filled,
    in_child,
    on_device,
    random_bytes,
    same_bits,
    stall,
    torch_module,
)

clause = pytest.mark.clause


def cycle(**options):
    return hwsafe.sleep(**options), hwsafe.wake()


@clause("memory.returned")
@pytest.mark.alone
@pytest.mark.parametrize("on_sleep", ["offload", "discard"])
def test_the_driver_has_the_memory_back(on_sleep):
    """Sleep problem 18."""
    region = hwsafe.safe_map("big", on_sleep=on_sleep)
    tensors = [filled(region, random_bytes(64 * MIB)) for _ in range(3)]
    cycle()
    awake, size = witness.used_bytes(), region.stats().size
    assert witness.is_mapped(tensors[0].data_ptr()) is not False
    report = hwsafe.sleep()
    assert awake - witness.used_bytes() >= 0.97 * size
    assert report.bytes_freed == size >= 192 * MIB
    assert not any(witness.is_mapped(tensor.data_ptr()) for tensor in tensors)
    assert region.stats().mapped == 0
    assert hwsafe.wake().bytes_mapped == size
    assert abs(witness.used_bytes() - awake) < 16 * MIB


def expandable_segments_sleep():
    outside = on_device(torch.ones(8 * MIB))
    with hwsafe.safe_map("weights") as weights:
        inside = on_device(torch.arange(8 * MIB))
    assert (hwsafe.region_of(inside), hwsafe.region_of(outside)) == (weights, None)
    assert hwsafe.sleep().bytes_freed >= inside.nbytes
    assert not witness.is_mapped(inside.data_ptr())
    hwsafe.wake()
    assert torch.equal(inside.cpu(), torch.arange(8 * MIB))


@clause("memory.returned")
@pytest.mark.needs("expandable-segments")
def test_with_expandable_segments():
    """Sleep problem 19."""
    in_child(
        expandable_segments_sleep, variables={"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    )


@clause("memory.drain")
@pytest.mark.needs("streams")
def test_sleep_waits_for_every_stream():
    """Sleep problem 9."""
    region = hwsafe.safe_map("weights")
    tensor, update = filled(region, torch.zeros(1024)), on_device(torch.ones(1024))
    cycle()
    side = torch_module().Stream()
    with torch_module().stream(side):
        stall(200)
        tensor.copy_(update, non_blocking=True)
    control(not side.query(), "a write that is still queued at sleep")
    cycle()
    assert (tensor.cpu() == 1).all()


@clause("memory.addresses")
def test_views_stay_valid():
    tensor = filled(hwsafe.safe_map("weights"), torch.arange(3 * MIB))
    view, address = tensor[1000:1004], tensor.data_ptr()
    for _ in range(3):
        cycle()
        assert tensor.data_ptr() == address
        assert witness.is_mapped(address) is not False
        assert view.cpu().tolist() == [1000, 1001, 1002, 1003]


@clause("memory.graphs")
@pytest.mark.needs("graphs")
def test_a_graph_and_its_pool_sleep_and_replay():
    """Sleep problem 28."""
    weights, graphs = hwsafe.safe_map("weights"), hwsafe.safe_map("graphs")
    table, ids = filled(weights, torch.arange(4096.0).view(64, 64)), on_device([3] * 40_000)
    results = []

    def step():
        temporary = hwsafe.masked_gather(table, ids)
        results.append(hwsafe.masked_gather(temporary, ids[:2]))

    graph = capture(step, pool=graphs.graph_pool())
    assert hwsafe.region_of(results[0]) is graphs
    with hwsafe.configure(scrub="poison"):
        assert hwsafe.sleep(graphs, weights).bytes_freed > 10 * MIB
        hwsafe.wake()
    ids.copy_(torch.full((40_000,), 5))
    graph.replay()
    assert results[0].cpu().tolist() == [list(range(320, 384))] * 2


@clause("memory.offload")
@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("backup", ["pinned", "pageable", "file"])
def test_offloaded_bytes_return(backup, pack):
    region = hwsafe.safe_map("weights")
    values = [
        random_bytes(1),
        random_bytes(5 * MIB + 3),
        (torch.randn(35 * MIB) * 0.02).bfloat16(),
        torch.randn(70_001).half(),
        torch.zeros(100_000),
    ]
    tensors = [filled(region, one) for one in values]
    with hwsafe.configure(backup=backup, pack=pack, scrub="poison"):
        slept = hwsafe.sleep()
        assert getattr(region.stats(), backup) >= slept.bytes_transferred > 0
        woken = hwsafe.wake()
    assert all(map(same_bits, tensors, values))
    assert slept.bytes_copied == woken.bytes_copied >= sum(one.nbytes for one in values)
    assert slept.tags == woken.tags == ("weights",)


@clause("memory.offload")
def test_a_backup_over_the_budget_spills_to_a_file():
    """Sleep problem 4."""
    region = hwsafe.safe_map("weights")
    values = random_bytes(160 * MIB)
    tensor = filled(region, values)
    with hwsafe.configure(backup="pinned", host_budget="70MiB"):
        hwsafe.sleep()
        stats = region.stats()
        hwsafe.wake()
    assert 0 < stats.pinned <= 70 * MIB
    assert stats.pinned + stats.file >= 160 * MIB
    assert same_bits(tensor, values)


@clause("memory.offload")
def test_reserving_and_releasing_the_backup():
    """Sleep problems 1, 2 and 3."""
    region = hwsafe.safe_map("weights")
    tensor = filled(region, random_bytes(70 * MIB))
    with hwsafe.configure(backup="pinned"):
        region.reserve_backup().result(timeout=60)
        reserved = region.stats().pinned
        assert reserved >= 70 * MIB
        values = random_bytes(MIB)
        tensor[:MIB].copy_(values)
        slept, _ = cycle()
        assert slept.bytes_copied >= 70 * MIB
        assert "/s)" in str(slept)
        assert region.stats().pinned == reserved
        with hwsafe.configure(keep_backup=False):
            cycle()
        assert region.stats().pinned == 0
        cycle()
    assert same_bits(tensor[:MIB], values)


def flip_bit(words):
    words[123_457] ^= 1 << 17


def swap_words(words):
    words[[70_000, 70_001]] = words[[70_001, 70_000]]


def swap_distant_words(words):
    words[[16_384, 16_388]] = words[[16_388, 16_384]]


def swap_pages(words):
    words[:16_384], words[16_384:32_768] = words[16_384:32_768].clone(), words[:16_384].clone()


def add_and_subtract(words):
    words[5] += 1
    words[7] -= 1


@clause("memory.changes")
@pytest.mark.parametrize("backup", ["pinned", "file"])
@pytest.mark.parametrize(
    "change", [flip_bit, swap_words, swap_distant_words, swap_pages, add_and_subtract]
)
def test_a_small_change_is_saved(change, backup):
    words = random_bytes(4 * MIB).view(torch.int32)
    tensor = filled(hwsafe.safe_map("weights"), words)
    with hwsafe.configure(backup=backup):
        cycle()
        change(words)
        version = tensor._version
        tensor.data.copy_(words)
        assert tensor._version == version  # As after a raw kernel's write.
        cycle()
    assert same_bits(tensor, words)


@clause("memory.changes")
def test_contents_that_pack_better_and_worse_in_turn():
    region = hwsafe.safe_map("weights")
    tensor = region.empty(3 * MIB, dtype=torch.bfloat16)
    noise = random_bytes(6 * MIB).view(torch.bfloat16)
    weights, zeros = torch.randn(3 * MIB).bfloat16(), torch.zeros_like(noise)
    with hwsafe.configure(pack=True):
        for values in (zeros, weights, torch.cat([noise[:40_000], weights[40_000:]]), noise, zeros):
            tensor.copy_(values)
            cycle()
            assert same_bits(tensor, values)


@clause("memory.scrub")
@pytest.mark.parametrize(("policy", "byte"), [("zero", 0), ("poison", 255)])
def test_discarded_memory_is_scrubbed(policy, byte):
    """Sleep problems 11, 16 and 17."""
    kv = hwsafe.safe_map("kv", on_sleep="discard")
    dirt = [torch.full((size,), 0x5A, dtype=torch.uint8) for size in (3, 1000, 40 * MIB + 1)]
    tensors = [filled(kv, one) for one in dirt]
    # Its page is restored whole, so old bytes come back even where fresh pages are clean.
    hwsafe.preserve(tensors[1][:1])

    hwsafe.scrub_on_wake(kv, "none")
    assert cycle()[1].bytes_scrubbed == 0
    control(bool((tensors[1].cpu()[1:] != byte).any()), "stale bytes without a scrub")

    for tensor, one in zip(tensors, dirt, strict=True):
        tensor.copy_(one)
    hwsafe.scrub_on_wake(kv, policy)
    assert cycle()[1].bytes_scrubbed >= 40 * MIB
    assert all((tensor.cpu()[1:] == byte).all() for tensor in tensors)
    assert kv.stats().discarded >= 40 * MIB


@clause("memory.scrub")
def test_the_policy_at_wake_applies_and_never_drops_offloaded_data():
    weights, kv = hwsafe.safe_map("weights"), hwsafe.safe_map("kv", on_sleep="discard")
    kept, floats, integers = (
        filled(r, torch.ones(9, dtype=d))
        for r, d in [(weights, torch.float32), (kv, torch.bfloat16), (kv, torch.int32)]
    )
    hwsafe.scrub_on_wake(weights, "poison")
    hwsafe.sleep()
    with environment(HWSAFE_SCRUB="zero, kv=Poison"):
        hwsafe.wake()
    assert (kept.cpu() == 1).all()
    assert floats.cpu().isnan().all()
    assert (integers.cpu() == -1).all()
    cycle()
    assert (integers.cpu() == 0).all()


@clause("memory.scrub")
def test_on_sleep_overrides_for_one_call():
    weights, kv = hwsafe.safe_map("weights"), hwsafe.safe_map("kv", on_sleep="discard")
    first, second = filled(weights, torch.ones(9)), filled(kv, torch.ones(9))
    cycle(on_sleep="offload")
    assert (first.cpu().sum(), second.cpu().sum()) == (9, 9)
    cycle(on_sleep="discard")
    assert (first.cpu().sum(), second.cpu().sum()) == (0, 0)
    first.copy_(torch.ones(9))
    cycle()
    assert first.cpu().sum() == 9


@clause("memory.wake-complete")
def test_wake_is_complete_on_return():
    weights, kv = hwsafe.safe_map("weights"), hwsafe.safe_map("kv", on_sleep="discard")
    values = random_bytes(128 * MIB)
    kept, scrubbed = filled(weights, values), kv.empty(256 * MIB, dtype=torch.uint8)
    hwsafe.scrub_on_wake(kv, "poison")
    has_streams = "streams" in hwsafe.backend().capabilities
    with torch_module().stream(torch_module().Stream() if has_streams else None):
        cycle()
        assert (scrubbed[-1000:].cpu() == 255).all()
        assert same_bits(kept[-1000:], values[-1000:])


@clause("memory.marks")
def test_preserve_and_fill_touch_only_their_elements():
    """Sleep problems 12 and 15."""
    kv, weights = hwsafe.safe_map("kv", on_sleep="discard"), hwsafe.safe_map("weights")
    values = torch.arange(1.0, 1 + 300 * 301).view(300, 301)
    dropped, kept = filled(kv, values), filled(weights, values)
    hwsafe.preserve(dropped[:, 7], dropped[100:200])
    hwsafe.scrub_on_wake(dropped[150, ::2], fill=1.5)
    hwsafe.scrub_on_wake(kept[::3, 1:4], "poison")
    hwsafe.scrub_on_wake(kept[299])

    wanted_dropped, wanted_kept = torch.zeros_like(values), values.clone()
    wanted_dropped[:, 7], wanted_dropped[100:200] = values[:, 7], values[100:200]
    wanted_dropped[150, ::2] = 1.5
    wanted_kept.view(torch.int32)[::3, 1:4] = -1
    wanted_kept[299] = 0
    for _ in range(2):
        cycle()
        assert same_bits(dropped, wanted_dropped)
        assert same_bits(kept, wanted_kept)


@clause("memory.marks")
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (torch.bool, True),
        (torch.int8, -3),
        (torch.float16, 1.0),
        (torch.int64, -(2**62)),
        (torch.complex128, 1 + 2j),
    ],
)
def test_a_fill_of_any_dtype(dtype, fill):
    tensor = hwsafe.safe_map("weights").empty(3 * MIB + 7, dtype=dtype)
    hwsafe.scrub_on_wake(tensor[3:], fill=fill)
    slept, _ = cycle()
    assert slept.bytes_copied <= MIB
    assert torch.equal(tensor.cpu()[3:], torch.full((3 * MIB + 4,), fill, dtype=dtype))


@clause("memory.marks")
def test_a_mark_lapses_with_its_memory():
    weights = hwsafe.safe_map("weights")
    neighbour, first = weights.empty(64), weights.empty(64)
    hwsafe.scrub_on_wake(first, fill=7)
    address = first.data_ptr()
    del first
    successors = [filled(weights, torch.ones(64)) for _ in range(50)]
    control(any(one.data_ptr() == address for one in successors), "an address that is reused")
    cycle()
    assert all((one.cpu() == 1).all() for one in successors)
    assert hwsafe.region_of(neighbour) is weights


@clause("memory.marks")
def test_discard_drops_whole_storages_for_one_sleep():
    weights, values = hwsafe.safe_map("weights"), torch.arange(1.0, 1001)
    before, dropped, after = (filled(weights, values) for _ in range(3))
    hwsafe.preserve(dropped[:10])
    outside = on_device(values)
    cycle(discard={dropped.data_ptr(), after[1:].data_ptr(), outside.data_ptr(), 0})
    assert same_bits(dropped, values.where(values <= 10, 0))
    assert all(same_bits(other, values) for other in (before, after, outside))

    dropped.copy_(values)
    cycle()
    assert same_bits(dropped, values)
    with pytest.raises(hwsafe.ArgumentTypeError, match="data_ptr"):
        hwsafe.sleep(discard=[dropped])
    assert not weights.asleep


@clause("memory.states")
def test_on_sleep_overrides_by_tag():
    values = torch.arange(1.0, 1001)
    own = {"weights": "offload", "kv": "discard", "unnamed": "offload"}
    tensors = [filled(hwsafe.safe_map(tag, on_sleep=own[tag]), values) for tag in own]
    cycle(on_sleep={"weights": "discard", "kv": "offload"})
    assert [same_bits(tensor, values) for tensor in tensors] == [False, True, True]

    for wrong in ({"wieghts": "discard"}, {"weights": "drop"}):
        with pytest.raises(hwsafe.ArgumentError):
            hwsafe.sleep(on_sleep=wrong)
    assert not any(region.asleep for region in hwsafe.regions())


@clause("memory.states")
def test_each_tag_sleeps_and_wakes_once():
    """Sleep problems 8 and 13."""
    weights, kv = hwsafe.safe_map("weights"), hwsafe.safe_map("kv", on_sleep="discard")
    first, second = filled(weights, torch.ones(9)), filled(kv, torch.ones(9))
    hwsafe.preserve(second)
    assert hwsafe.wake().tags == ()
    assert hwsafe.sleep("kv", kv).tags == ("kv",)
    assert hwsafe.sleep().tags == ("weights",)
    assert hwsafe.sleep(on_sleep="discard").bytes_freed == 0
    assert hwsafe.wake("weights").tags == ("weights",)
    assert (first.cpu().sum(), kv.asleep) == (9, True)
    assert hwsafe.wake("weights", "kv").tags == ("kv",)
    assert second.cpu().sum() == 9


@clause("memory.states")
def test_callbacks():
    """Sleep problem 22."""
    region = hwsafe.safe_map("weights")
    tensor, calls = filled(region, torch.ones(2)), []
    region.before_sleep(lambda: calls.append(("sleep", tensor.cpu().sum().item())))
    region.after_wake(lambda: calls.append(("wake", tensor.cpu().sum().item())))
    cycle()
    hwsafe.wake()
    assert calls == [("sleep", 2), ("wake", 2)]

    remove = hwsafe.safe_map("other").before_sleep(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        hwsafe.sleep()
    assert calls[2:] == [("sleep", 2), ("wake", 2)]
    remove()
    assert hwsafe.sleep().tags == ("weights", "other")


def leave_regions(asleep):
    region = hwsafe.safe_map("weights")
    tensors = [filled(region, torch.ones(MIB)), filled(hwsafe.safe_map("kv"), torch.ones(9))]
    cycle()
    if asleep:
        hwsafe.sleep()
    return tensors


@clause("memory.exit")
@pytest.mark.parametrize("asleep", [False, True])
def test_exit_is_clean(asleep):
    """Sleep problem 24."""
    assert "hwsafe" not in in_child(leave_regions, asleep)


@clause("memory.marks")
def test_a_modules_plain_attributes_are_preserved_and_never_dropped():
    module = torch.nn.Module()
    module.kept = filled(hwsafe.safe_map("kv", on_sleep="discard"), torch.ones(3))
    hwsafe.preserve({"draft": module}.values())
    hwsafe.scrub_on_wake(module)
    cycle()
    assert module.kept.cpu().tolist() == [1, 1, 1]
