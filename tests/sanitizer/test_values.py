"""Ids, repeats and decode metadata."""

import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import hwsafe
from hwsafe.conformance.harness import on_device
from tests.sanitizer.findings import finds

STRICT = {
    "embedding": lambda table, ids: F.embedding(ids, table),
    "embedding_bag": lambda table, ids: F.embedding_bag(ids[None], table),
    "index_select": lambda table, ids: table.t().index_select(-1, ids),
    "gather": lambda table, ids: table.gather(0, ids[:, None]),
    "scatter": lambda table, ids: table.scatter(0, ids[:, None], 1.0),
    "scatter_add_": lambda table, ids: table.scatter_add_(0, ids[:, None], table[:2].clone()),
    "index_copy_": lambda table, ids: table.index_copy_(0, ids, table[:2].clone()),
    "index_add": lambda table, ids: table.index_add(0, ids, table[:2]),
}
WRAPPING = {
    "subscript": lambda table, ids: table.t()[:, ids],
    "assignment": lambda table, ids: table.__setitem__(ids, 1.0),
    "index_fill_": lambda table, ids: table.index_fill_(0, ids, 1.0),
}


@pytest.mark.parametrize("name", STRICT | WRAPPING)
def test_ids_at_each_edge(name, device):
    for value in (-(2**63), -5, -4, -1, 0, 3, 4, 2**63 - 1):
        bad = not (-4 if name in WRAPPING else 0) <= value < 4
        with finds(*["id-out-of-range"] * bad) as report, torch.inference_mode(value % 2 == 0):
            (STRICT | WRAPPING)[name](torch.ones(4, 9, device=device), on_device([1, value]))
        assert (f"id {value} at [1" in str(report)) == bad


@pytest.mark.parametrize(
    ("repeats", "size", "bad"),
    [
        ([2, 1], 3, 0),
        ([2, 1], None, 0),
        ([2], 4, 0),
        ([2, 1], 5, 1),
        ([2, 1], 2, 1),
        ([4, -1], 3, 1),
    ],
)
def test_repeats_must_add_up_to_the_output_size(repeats, size, bad):
    with finds(*["repeats-mismatch"] * bad):
        on_device([10, 20]).repeat_interleave(on_device(repeats), output_size=size)


def test_a_malformed_call_gets_torchs_own_error():
    with hwsafe.sanitize(), pytest.raises(IndexError, match="Dimension out of range"):
        torch.ones(2).index_select(3, torch.tensor([0]))


@pytest.mark.parametrize("bad", [False, True])
def test_metadata_is_checked_in_both_forms(bad):
    kinds = ["bad-metadata"] * bad
    offsets = on_device([0, 3 if bad else 1, 2, -1, -1], torch.int32)
    with finds(*kinds) as report:
        buffers = hwsafe.DecodeBuffers("vllm", query_start_loc=offsets)
        hwsafe.pad_decode_metadata(buffers, num_reqs=2, padded_reqs=4, padded_tokens=4)
    assert ("query_start_loc[2] is 2, but offsets must not fall" in str(report)) == bad

    buffers = hwsafe.DecodeBuffers.allocate(
        "vllm", max_reqs=2, max_tokens=2, max_blocks=1, block_size=8
    )
    with finds(*kinds):
        hwsafe.pad_decode_metadata(buffers, seq_lens=[3, 3], block_table=[[1], [1 if bad else 2]])
