"""Correct code gives the same results under the sanitizer, and the same kinds of error."""

import io
import tracemalloc

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import embedding_bag, scaled_dot_product_attention
from torch.testing._internal.distributed.fake_pg import FakeStore

import hwsafe
from hwsafe.conformance.harness import cycle, filled
from tests.sanitizer.findings import finds

SQUARE = torch.arange(9.0).view(3, 3) / 7


@torch.library.custom_op("transparency::project", mutates_args=())
def project(real: torch.Tensor, phases: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(real * phases.conj())[..., 1] @ real


def under_autocast(function, *arguments, dtype=torch.float16):
    with torch.inference_mode(), torch.autocast("cpu", dtype=dtype):
        return function(*arguments)


def conjugated(function):
    with torch.inference_mode():
        return function(torch.complex(SQUARE, SQUARE.T.square()))


@pytest.mark.parametrize(
    "compute",
    [
        lambda: under_autocast(
            lambda: torch.einsum("ij,jk", SQUARE @ SQUARE, SQUARE), dtype=torch.bfloat16
        ),
        lambda: under_autocast(torch.gru_cell, SQUARE, SQUARE, *[SQUARE.repeat(3, 1)] * 2),
        # Its scores overflow, unless autocast stays off inside it.
        lambda: under_autocast(scaled_dot_product_attention, *[torch.full((2, 8, 64), 100.0)] * 3),
        lambda: under_autocast(project, SQUARE, SQUARE * 1j),
        lambda: conjugated(torch.fft.hfft),
        lambda: conjugated(torch.linalg.pinv),
        lambda: torch.func.jvp(lambda x: x * SQUARE, (SQUARE,), (SQUARE,))[1],
        lambda: SQUARE.to_sparse().index_select(0, torch.tensor([-1])).to_dense(),
    ],
)
def test_results_do_not_change(compute):
    wanted = compute()
    with hwsafe.sanitize():
        torch.testing.assert_close(compute(), wanted, rtol=0, atol=0)


def test_a_bad_id_is_still_an_index_error():
    with finds("id-out-of-range"), pytest.raises(IndexError):
        torch.nn.functional.embedding(torch.tensor([3]), SQUARE)


def test_a_bad_id_past_the_last_bag_is_found():
    ids, offsets = torch.tensor([0, 1, 9]), torch.tensor([0, 2])
    with finds("id-out-of-range"):
        embedding_bag(ids, SQUARE, offsets, include_last_offset=True, mode="max")


def test_a_lazy_module_runs_after_a_wake():
    tensor = filled(hwsafe.safe_map("weights"), SQUARE)
    with finds():
        cycle()
        assert torch.nn.LazyLinear(2, device=tensor.device)(tensor).shape == (3, 2)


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


def test_a_masked_fill_of_a_large_cache_takes_little_memory(device):
    cache = hwsafe.safe_map("kv", on_sleep="discard").empty((8, 1 << 20), dtype=torch.uint8)
    with finds():
        cycle()
        tracemalloc.start()
        cache.masked_fill_(torch.ones(8, 1, dtype=torch.bool, device=device), 1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < cache.nbytes


@pytest.mark.parametrize(("rank", "kinds"), [(0, ("weights-not-reloaded",) * 2), (1, ())])
def test_a_broadcast_reloads_weights_on_every_rank_but_its_own(rank, kinds):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
    try:
        with finds(*kinds):
            with hwsafe.safe_map("weights", on_sleep="discard", device="cpu"):
                model = torch.nn.Linear(3, 3, bias=False)
            hwsafe.sleep()
            hwsafe.wake()
            dist.broadcast(model.weight.data, 0)
            model(SQUARE)
    finally:
        dist.destroy_process_group()


def test_a_collectives_output_reloads_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        # Without a scrub to look at, only the operator's schema can show that it wrote.
        with finds(), hwsafe.configure(scrub="none"):
            with hwsafe.safe_map("weights", on_sleep="discard", device="cpu"):
                model = torch.nn.Linear(3, 3, bias=False)
            cycle()
            dist.scatter(model.weight.data, [torch.eye(3)])
            assert torch.equal(model(SQUARE), SQUARE)
    finally:
        dist.destroy_process_group()
