"""Memory that is asleep, or that a wake has not restored."""

import pytest
import torch

import hwsafe
from hwsafe.conformance.harness import cycle, filled, on_device
from tests.sanitizer.findings import finds


def discarded(policy, dtype=torch.float32):
    region = hwsafe.safe_map("state", on_sleep="discard")
    hwsafe.scrub_on_wake(region, policy)
    return filled(region, torch.ones(8, 4, dtype=dtype))


@pytest.mark.parametrize(
    "use",
    [
        lambda tensor: tensor + 1,
        lambda tensor: tensor[2:].zero_(),
        lambda tensor: torch.cat([tensor, tensor]),
        lambda tensor: tensor.tolist(),
        lambda tensor: on_device([0.0])[tensor.view(torch.int32)],
        lambda tensor: hwsafe.masked_gather(tensor, on_device([0])),
        lambda tensor: hwsafe.Staging(tensor).upload([[1.0] * 4]),
    ],
)
def test_a_use_of_sleeping_memory_is_stopped_even_while_collecting(use):
    tensor = discarded("zero")
    hwsafe.sleep()
    with hwsafe.sanitize(collect=True) as report, pytest.raises(hwsafe.SanitizerError):
        use(tensor)
    (finding,) = report.findings
    assert (finding.kind, finding.region) == ("asleep", "state")


def test_a_sleeping_tensor_may_be_viewed_measured_and_read_from_its_backup():
    with finds():
        region = hwsafe.safe_map("weights")
        tensor = filled(region, torch.ones(2, 3))
        hwsafe.sleep()
        assert torch.zeros_like(tensor.t()[1:]).shape == tensor.new_ones(2, 2).shape
        assert region.read(tensor).sum() == 6
        hwsafe.wake()
        assert tensor.sum() == 6


def test_an_adopted_tensor_is_followed_into_its_region():
    with finds("asleep"):
        tensor = on_device([1.0]) + 1
        hwsafe.safe_map("weights").adopt(tensor)
        hwsafe.sleep()
        tensor.sum()


@pytest.mark.parametrize(
    ("policy", "dtype", "undefined"),
    [
        ("none", torch.int32, True),
        ("poison", torch.float32, True),
        ("poison", torch.int32, False),
        ("zero", torch.float32, False),
    ],
)
def test_the_scrub_policy_says_what_is_undefined(policy, dtype, undefined):
    tensor = discarded(policy, dtype)
    with finds(*["unwritten-after-wake"] * undefined):
        cycle()
        tensor.mul_(0)


def test_marked_and_new_tensors_are_defined():
    kept, ones, zeros = (discarded("none") for _ in range(3))
    hwsafe.preserve(kept)
    hwsafe.scrub_on_wake(ones, fill=1.0)
    hwsafe.scrub_on_wake(zeros, "zero")
    with finds():
        cycle()
        with hwsafe.safe_map("state"):
            assert (kept + ones + zeros + on_device(1.0)).sum() == 96


WRITES = {
    "slice": lambda table, ids, rows: table[2:6:3].copy_(rows),
    "subscript": lambda table, ids, rows: table.__setitem__(ids - 8, rows),
    "index_copy_": lambda table, ids, rows: table.index_copy_(0, ids, rows),
    "scatter_": lambda table, ids, rows: table.scatter_(0, ids[:, None].expand(2, 4), rows),
    "masked_put": lambda table, ids, rows: hwsafe.masked_put(table, ids, rows),
}
READS = {
    "subscript": lambda table, ids: table[ids, 1:],
    "mask": lambda table, ids: table[torch.isin(on_device(range(8)), ids)],
    "index_select": lambda table, ids: table.t().index_select(1, ids),
    "gather": lambda table, ids: table.gather(0, ids[:, None]),
    "masked_gather": lambda table, ids: hwsafe.masked_gather(table, ids + 9, ranges=[(9, 17, 0)]),
}


@pytest.mark.parametrize(("write", "read"), [*zip(WRITES, READS, strict=True)])
@pytest.mark.parametrize("rows", [[5, 2], [2, 3]])
def test_rows_are_told_apart(write, read, rows):
    table = discarded("none")
    with finds(*["unwritten-after-wake"] * (3 in rows)):
        cycle()
        WRITES[write](table, on_device([2, 5]), on_device(torch.ones(2, 4)))
        assert READS[read](table, on_device(rows)).shape


@pytest.mark.parametrize("rows", [1, 2])
def test_an_upload_writes_only_its_rows(rows):
    state = discarded("none")
    with finds(*["unwritten-after-wake"] * (rows > 1)):
        cycle()
        hwsafe.Staging(state).upload([[1.0] * 4])
        state[:rows].sum()


def test_hwsafes_native_writes_count():
    with hwsafe.safe_map("state", on_sleep="discard") as region:
        buffers = hwsafe.DecodeBuffers.allocate("vllm", max_reqs=2, max_tokens=2)
        staging = hwsafe.Staging(region.empty(2, dtype=torch.int32))
    hwsafe.scrub_on_wake(region, "none")
    with finds():
        cycle()
        staging.upload([1, 2])
        meta = hwsafe.pad_decode_metadata(buffers, seq_lens=[3, 4])
        assert (meta.seq_lens + staging.tensor).tolist() == [4, 6]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("reloaded", [[], ["weight"], ["weight", "bias"]])
def test_discarded_weights_must_all_be_reloaded(reloaded, mode, device):
    with hwsafe.safe_map("weights", on_sleep="discard") as region:
        layer = torch.nn.Linear(4, 4, device=device)
    saved = {name: getattr(layer, name).detach().clone() for name in reloaded}
    region.after_wake(lambda: layer.load_state_dict(saved, strict=False))
    with finds(*["weights-not-reloaded"] * (len(reloaded) < 2)), mode():
        cycle()
        layer(torch.ones(4, device=device))


@pytest.mark.parametrize("tag", ["weights", "state"])
def test_a_buffer_is_a_weight_if_it_lies_among_parameters(tag, device):
    with hwsafe.safe_map("weights", on_sleep="discard"):
        linear = torch.nn.Linear(4, 4, device=device)
    with hwsafe.safe_map(tag, on_sleep="discard"):
        norm = torch.nn.BatchNorm1d(4, affine=False, device=device).eval()
    with finds(*["weights-not-reloaded"] * (tag == "weights")):
        cycle()
        linear.reset_parameters()
        norm(linear(torch.ones(1, 4, device=device)))


def test_weights_that_were_reloaded_unseen_are_not_blamed():
    with hwsafe.safe_map("weights", on_sleep="discard", device="cpu"):
        weight = torch.nn.Parameter(torch.ones(4))
    with finds():
        cycle()
        weight.detach().numpy()[:] = 2
        assert weight.sum() == 8
