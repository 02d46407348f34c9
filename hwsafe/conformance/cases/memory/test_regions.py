import gc
import threading

import pytest
import torch

import hwsafe
from hwsafe.conformance import witness
from hwsafe.conformance.harness import MIB, bits, capture, filled, on_device, random_bytes

clause = pytest.mark.clause


@clause("memory.capture")
def test_a_tag_has_one_region():
    region = hwsafe.safe_map("weights")
    assert hwsafe.safe_map("weights") is region
    assert hwsafe.safe_map("weights", on_sleep=" Offload ") is region
    assert hwsafe.regions() == [region]


@clause("memory.capture")
def test_contexts_nest_and_can_be_entered_again(device):
    def home():
        return hwsafe.region_of(torch.empty(8, device=device))

    with hwsafe.safe_map("outer") as outer:
        with hwsafe.safe_map("inner") as inner:
            assert home() is inner
            with outer, outer:
                assert home() is outer
            with hwsafe.suspend_capture():
                assert home() is None
                assert hwsafe.region_of(outer.empty(8)) is outer
            assert home() is inner
        assert home() is outer
    assert home() is None
    with pytest.raises(ZeroDivisionError), inner:
        raise ZeroDivisionError
    assert home() is None


@clause("memory.capture")
def test_other_threads_are_not_captured(device):
    made = []
    with hwsafe.safe_map("weights"):
        thread = threading.Thread(target=lambda: made.append(torch.empty(8, device=device)))
        thread.start()
        thread.join()
    assert hwsafe.region_of(made[0]) is None


@clause("memory.capture")
def test_small_tensors_of_two_tags_share_no_segment():
    """Sleep problem 14."""
    draft, kv = hwsafe.safe_map("draft"), hwsafe.safe_map("kv", on_sleep="discard")
    values = torch.arange(16)
    pairs = [(filled(kv, values), filled(draft, values)) for _ in range(20)]
    hwsafe.sleep("kv")
    assert all(torch.equal(own.cpu(), values) for _, own in pairs)
    assert all(hwsafe.region_of(other) is kv for other, _ in pairs)


@clause("memory.capture")
def test_a_model_that_a_loader_fills_from_another_thread_is_captured(device):
    def load():
        model.weight = torch.nn.Parameter(on_device(torch.ones(4, 4)))

    with hwsafe.safe_map("weights") as weights:
        model = torch.nn.Linear(4, 4, bias=False, device="meta")
        thread = threading.Thread(target=load)
        thread.start()
        thread.join()
        assert hwsafe.region_of(model.weight) is None
    assert hwsafe.region_of(model.weight) is weights
    assert torch.equal(model.weight.cpu(), torch.ones(4, 4))


@clause("memory.first-mapping")
@pytest.mark.parametrize(("policy", "byte"), [("zero", 0), ("poison", 255)])
def test_new_memory_is_scrubbed(policy, byte, device):
    with hwsafe.configure(scrub=policy):
        explicit = hwsafe.safe_map("a").empty(3 * MIB + 1, dtype=torch.uint8)
        with hwsafe.safe_map("b"):
            captured = torch.empty(1000, dtype=torch.uint8, device=device)
    assert (explicit.cpu() == byte).all()
    assert (captured.cpu() == byte).all()


@clause("memory.adopt")
def test_adopt_keeps_values_ties_and_views():
    values = torch.randn(64, 32)
    model = torch.nn.Module()
    model.embed = model.head = torch.nn.Parameter(on_device(values))
    model.register_buffer("scales", on_device(torch.ones(8)))
    outside_view = model.embed.detach()[5]
    region = hwsafe.safe_map("weights")
    region.adopt(model)
    region.adopt([model, outside_view])

    assert {hwsafe.region_of(t) for t in (model.embed, model.scales, outside_view)} == {region}
    assert model.embed is model.head
    assert model.embed.requires_grad
    assert outside_view.data_ptr() == model.embed[5].data_ptr()
    hwsafe.sleep()
    hwsafe.wake()
    assert torch.equal(model.head.cpu(), values)


@clause("memory.adopt")
def test_adopt_takes_a_tensor_from_another_region_with_its_marks():
    first, second = hwsafe.safe_map("first"), hwsafe.safe_map("second", on_sleep="discard")
    tensor = filled(first, torch.arange(1, 9))
    hwsafe.preserve(tensor[:4])
    second.adopt(tensor)
    hwsafe.sleep()
    hwsafe.wake()
    assert hwsafe.region_of(tensor) is second
    assert tensor.cpu().tolist() == [1, 2, 3, 4, 0, 0, 0, 0]


@clause("memory.adopt")
@pytest.mark.alone
def test_adopt_needs_room_for_one_tensor(device):
    """Sleep problem 20."""
    region = hwsafe.safe_map("weights")
    region.empty(1)
    tensors = [on_device(torch.full((64 * MIB,), n, dtype=torch.uint8)) for n in range(6)]
    with witness.crowded(leave=100 * MIB):
        region.adopt(tensors)
    assert [int(tensor[-1:].cpu()) for tensor in tensors] == list(range(6))
    assert all(hwsafe.region_of(tensor) is region for tensor in tensors)


@clause("memory.read")
@pytest.mark.parametrize("backup", ["pinned", "pageable", "file"])
def test_read_awake_and_asleep(backup):
    region = hwsafe.safe_map("weights")
    values = torch.randn(700, 900).bfloat16()
    tensor = filled(region, values)
    assert torch.equal(region.read(tensor), values)
    assert region.read(tensor.T).is_contiguous()
    with hwsafe.configure(backup=backup, pack=True):
        hwsafe.sleep()
    for view in (
        lambda t: t,
        lambda t: t[333:340, 5],
        lambda t: t.T,
        lambda t: t[:0],
        lambda t: t[9, 9],
    ):
        assert torch.equal(region.read(view(tensor)), view(values))


@clause("memory.read")
def test_read_refuses_what_was_discarded():
    kv = hwsafe.safe_map("kv", on_sleep="discard")
    tensor = filled(kv, torch.arange(12).view(3, 4))
    hwsafe.preserve(tensor[:, 1])
    hwsafe.sleep()
    assert kv.read(tensor[:, 1]).tolist() == [1, 5, 9]
    with pytest.raises(hwsafe.AsleepError, match="did not back this tensor up"):
        kv.read(tensor)
    with pytest.raises(ValueError, match="not in region 'kv'"):
        kv.read(on_device([1]))


@clause("memory.unused")
@pytest.mark.alone
@pytest.mark.parametrize("freed_while", ["awake", "asleep"])
def test_freed_tensors_hold_nothing(freed_while):
    """Sleep problems 7, 20 and 21."""
    region = hwsafe.safe_map("weights")
    small = filled(region, torch.arange(100))
    hwsafe.sleep()
    hwsafe.wake()
    used = witness.used_bytes()
    with hwsafe.configure(backup="pageable"):
        large = filled(region, random_bytes(96 * MIB))
        hwsafe.sleep()
        assert region.stats().pageable >= 96 * MIB
        if freed_while == "awake":
            hwsafe.wake()
        del large
        hwsafe.sleep()
        hwsafe.wake()
        region.trim()
        hwsafe.sleep()
        hwsafe.wake()
    stats = region.stats()
    assert stats.live < MIB
    assert stats.mapped <= 4 * MIB
    assert stats.pageable <= MIB
    assert witness.used_bytes() - used < 32 * MIB
    assert small.cpu().tolist() == list(range(100))


@clause("memory.unused")
@pytest.mark.alone
def test_close_gives_everything_back():
    hwsafe.safe_map("warm").empty(1)
    gc.collect()
    used, files = witness.used_bytes(), witness.open_files()
    region = hwsafe.safe_map("weights")
    tensor = filled(region, random_bytes(96 * MIB))
    with hwsafe.configure(backup="file"):
        hwsafe.sleep(region)
    with pytest.raises(hwsafe.StateError, match="still has tensors"):
        region.close()
    hwsafe.wake()
    del tensor
    region.close()
    region.close()
    assert witness.used_bytes() - used < 32 * MIB
    assert witness.open_files() <= files
    assert hwsafe.safe_map("weights", on_sleep="discard") is not region
    with pytest.raises(hwsafe.StateError, match="closed"):
        region.empty(1)


@clause("memory.unused")
def test_tensors_outlive_a_closed_region():
    region = hwsafe.safe_map("weights")
    tensor = filled(region, torch.arange(5))
    region.close()
    hwsafe.safe_map("next").empty(1)
    hwsafe.sleep()
    assert hwsafe.region_of(tensor) is None
    assert tensor.cpu().tolist() == [0, 1, 2, 3, 4]


@clause("memory.states")
def test_a_sleeping_region_refuses_use():
    """Sleep problem 10."""
    region = hwsafe.safe_map("kv")
    tensor = region.empty(4)
    hwsafe.sleep()
    for use in (
        region.assert_awake,
        region.__enter__,
        region.graph_pool,
        region.reserve_backup,
        lambda: region.empty(1),
        lambda: region.adopt(on_device([1])),
        lambda: region.in_use().__enter__(),
        lambda: hwsafe.preserve(tensor),
        lambda: hwsafe.safe_map("other").adopt(tensor),
    ):
        with pytest.raises(hwsafe.AsleepError, match="region 'kv' is asleep"):
            use()
    hwsafe.wake()
    region.assert_awake()


@clause("memory.states")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r, t: hwsafe.safe_map(""), ValueError, "not empty"),
        (lambda r, t: hwsafe.safe_map(3), TypeError, "must be a str"),
        (lambda r, t: hwsafe.safe_map("x", on_sleep="drop"), ValueError, "'offload', 'discard'"),
        (
            lambda r, t: hwsafe.safe_map("w", on_sleep="discard"),
            ValueError,
            "has on_sleep='offload'",
        ),
        (lambda r, t: hwsafe.safe_map("x", device="nowhere"), ValueError, "is not a device"),
        (lambda r, t: hwsafe.safe_map("x", device="meta"), ValueError, "no backend"),
        (lambda r, t: hwsafe.sleep("w", "typo"), KeyError, "no region has the tag 'typo'.*'w'"),
        (lambda r, t: hwsafe.wake("typo"), ValueError, "no region has the tag"),
        (lambda r, t: hwsafe.sleep(["w"]), TypeError, "not list"),
        (lambda r, t: hwsafe.sleep(on_sleep="keep"), ValueError, "on_sleep is 'keep'"),
        (lambda r, t: hwsafe.sleep(timeout=-1), ValueError, "timeout"),
        (lambda r, t: hwsafe.sleep(group=3), TypeError, "process group"),
        (lambda r, t: r.empty((-1,)), ValueError, "no tensor has shape"),
        (lambda r, t: r.empty(2, dtype="float"), TypeError, "dtype 'float'"),
        (
            lambda r, t: r.empty(1 << 50, dtype=torch.uint8),
            torch.OutOfMemoryError,
            "needs 1024.00 TiB",
        ),
        (lambda r, t: r.adopt(torch.empty(2, device="meta")), ValueError, "is on meta"),
        (lambda r, t: r.adopt("model"), TypeError, "not str"),
        (lambda r, t: hwsafe.scrub_on_wake(r, "ones"), ValueError, "'zero', 'poison', 'none'"),
        (lambda r, t: hwsafe.scrub_on_wake(r, fill=1), ValueError, "no dtype for fill"),
        (lambda r, t: hwsafe.scrub_on_wake(t, "zero", fill=1), ValueError, "not both"),
        (lambda r, t: hwsafe.scrub_on_wake(t, fill=0.5), ValueError, "cannot hold"),
        (lambda r, t: hwsafe.scrub_on_wake([t, on_device([1])]), ValueError, "in no region"),
        (lambda r, t: hwsafe.preserve(r), TypeError, "not Region"),
    ],
)
def test_a_bad_argument_changes_nothing(call, error, message):
    region = hwsafe.safe_map("w")
    tensor = filled(region, torch.arange(4))
    with pytest.raises(error, match=message) as raised:
        call(region, tensor)
    assert isinstance(raised.value, hwsafe.Error)
    assert hwsafe.regions() == [region]
    assert not region.asleep
    hwsafe.sleep()
    hwsafe.wake()
    assert torch.equal(bits(tensor), bits(torch.arange(4)))


@clause("memory.states")
@pytest.mark.needs("graphs")
def test_sleep_and_wake_are_refused_in_capture():
    awake, asleep = hwsafe.safe_map("awake"), hwsafe.safe_map("asleep")
    tensors = awake.empty(4), asleep.empty(4)
    hwsafe.sleep(asleep)

    def step():
        for call in (hwsafe.sleep, hwsafe.wake, awake.__enter__, lambda: awake.empty(1)):
            with pytest.raises(hwsafe.StateError, match="graph capture"):
                call()
        tensors[0].zero_()

    capture(step).replay()
    assert (awake.asleep, asleep.asleep) == (False, True)
