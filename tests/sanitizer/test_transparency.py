"""Correct code gives the same results under the sanitizer, and the same kinds of error."""

import io

import pytest
import torch
import torch.distributed as dist

import hwsafe
from hwsafe.conformance.harness import filled
from tests.sanitizer.findings import finds

SQUARE = torch.arange(9.0).view(3, 3) / 7
BAG = (torch.tensor([0, 1, -1]), SQUARE, torch.tensor([0, 2]))


def under_autocast():
    with torch.inference_mode(), torch.autocast("cpu"):
        return torch.einsum("ij,jk", SQUARE @ SQUARE, SQUARE)


def conjugated(function):
    with torch.inference_mode():
        return function(torch.complex(SQUARE, SQUARE.T.square()))


@pytest.mark.parametrize(
    "compute",
    [
        under_autocast,
        lambda: conjugated(torch.fft.hfft),
        lambda: conjugated(torch.linalg.pinv),
        lambda: torch.func.jvp(lambda x: x * SQUARE, (SQUARE,), (SQUARE,))[1],
        lambda: SQUARE.to_sparse().index_select(0, torch.tensor([-1])).to_dense(),
        lambda: torch.nn.functional.embedding_bag(*BAG, include_last_offset=True, mode="sum"),
    ],
)
def test_results_do_not_change(compute):
    wanted = compute()
    with hwsafe.sanitize():
        torch.testing.assert_close(compute(), wanted, rtol=0, atol=0)


def test_a_bad_id_is_still_an_index_error():
    with finds("id-out-of-range"), pytest.raises(IndexError):
        torch.nn.functional.embedding(torch.tensor([3]), SQUARE)


@pytest.mark.parametrize("use", [repr, lambda tensor: torch.save(tensor, io.BytesIO())])
@pytest.mark.parametrize("wrap", [torch.Tensor.detach, torch.nn.Parameter])
def test_printing_or_saving_sleeping_memory_is_stopped(wrap, use):
    tensor = wrap(filled(hwsafe.safe_map("weights"), SQUARE))
    hwsafe.sleep()
    with finds("asleep"):
        use(tensor)


@pytest.mark.parametrize(("rows", "kinds"), [(3, ()), (1, ("unwritten-after-wake",))])
def test_a_masked_fill_writes_only_where_its_mask_is_true(rows, kinds, device):
    state = filled(hwsafe.safe_map("state", on_sleep="discard"), SQUARE)
    with finds(*kinds), hwsafe.configure(scrub="none"):
        hwsafe.sleep()
        hwsafe.wake()
        state.masked_fill_(torch.arange(3, device=device)[:, None] < rows, 0).sum()


def test_a_collective_reloads_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with finds():
            with hwsafe.safe_map("weights", on_sleep="discard", device="cpu"):
                model = torch.nn.Linear(3, 3)
            hwsafe.sleep()
            hwsafe.wake()
            dist.broadcast(model.weight.data, 0)
            dist.scatter(model.bias.data, [torch.ones(3)])
            model(SQUARE)
    finally:
        dist.destroy_process_group()
