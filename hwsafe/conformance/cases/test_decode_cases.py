"""Worked examples from each engine, and the public bugs that padding has caused."""

import math

import numpy as np
import pytest
import torch

import hwsafe
from hwsafe import DecodeBuffers, Extra, Layout, pad_decode_metadata
from hwsafe.conformance.harness import Guarded, control, on_device

clause = pytest.mark.clause
PAGED = ["kv_indptr", "kv_indices", "kv_last_page_lens"]
SPARSE = [
    "sparse_kv_indptr",
    "sparse_kv_last_page_lens",
    "token_query_start_loc",
    "token_to_request",
]


def bound(layout, options=None, **fields):
    return DecodeBuffers(
        layout, **(options or {}), **{k: on_device(v, torch.int32) for k, v in fields.items()}
    )


def lists(meta, names):
    return {name: getattr(meta, name).cpu().tolist() for name in names}


def counts(reqs, tokens, padded_reqs, padded_tokens):
    return {
        "num_reqs": reqs,
        "num_tokens": tokens,
        "padded_reqs": padded_reqs,
        "padded_tokens": padded_tokens,
    }


def rejected(meta):
    try:
        hwsafe.check_decode_metadata(meta)
    except hwsafe.MetadataError:
        return True
    return False


# The layout, its options, the counts, and each field as the engine left it and as it must be.
IN_PLACE = {
    "P1": ("vllm-ascend", {}, counts(3, 6, None, 10), {
        "query_start_loc": ([0, 2, 4, 6, 8], [0, 2, 4, 6, 10]),
        "seq_lens": ([50, 40, 70, 48], [50, 40, 70, 0])}),
    "P2": ("vllm-ascend", {"max_reqs": 2}, counts(2, 5, 2, 8), {
        "query_start_loc": ([0, 3, 5, 5], [0, 3, 5, 8]),
        "seq_lens": ([9, 6, 4], [9, 6, 1]),
        "block_table": ([[1], [2], [3]], [[1], [2], [0]])}),
    "P3": ("vllm", {}, counts(2, 2, 4, 4), {
        "query_start_loc": ([0, 1, 2, -1, -1], [0, 1, 2, 2, 2])}),
    "P5": (Layout.preset("vllm").derive(seq_len=1), {}, counts(1, 1, 2, 2), {
        "seq_lens": ([20, 0], [20, 1]),
        "block_table": ([[3, 4], [-1, -1]], [[3, 4], [0, 0]])}),
    "P7": ("sglang", {}, counts(2, 2, 4, 4), {
        "seq_lens": ([7, 3, 0, 0], [7, 3, 1, 1]),
        "kv_indptr": ([0, 7, 10, 10, 10], [0, 7, 10, 11, 12])}),
    "P8": ("vllm-ascend", {}, counts(2, 2, 4, 4), {"positions": ([3, 4, 900, 901], [3, 4, 0, 0])}),
    "P10": ("vllm-ascend", {}, counts(2, 8, None, 12), {
        "token_seq_lens": ([1, 2, 3, 4] * 2 + [-3, -2, -1, 0], [1, 2, 3, 4] * 2 + [0] * 4)}),
    "P11-uniform": ("vllm-ascend", {}, counts(2, 2, 4, 4), {
        "query_start_loc": ([0, 1, 2, 2, 2], [0, 1, 2, 3, 4])}),
    "P11-mixed": ("vllm-ascend", {}, counts(2, 5, 4, 8), {
        "query_start_loc": ([0, 3, 5, 5, 5], [0, 3, 5, 8])}),
    "P15": (Layout("capped", offsets="spread", max_query_len=3), {}, counts(0, 0, 4, 11), {
        "query_start_loc": ([0, 2, 4, 6, 11], [0, 2, 5, 8, 11])}),
    "P19": (Layout.preset("sglang").derive(seq_len="query"), {}, counts(1, 2, 2, 4), {
        "query_start_loc": ([0, 2, 4], [0, 2, 4]),
        "seq_lens": ([5, 0], [5, 2])}),
    "P20": ("vllm", {}, counts(2, 2, 4, 4), {"state_indices": ([1, 2, 3, 3], [1, 2, 0, 0])}),
}  # fmt: skip


@clause("decode.padding")
@pytest.mark.parametrize("case", IN_PLACE)
def test_public_bugs(case):
    layout, options, step, fields = IN_PLACE[case]
    buffers = bound(layout, options, **{name: before for name, (before, _) in fields.items()})
    control(rejected(hwsafe.view_decode_metadata(buffers, **step)), f"{case} as the engine left it")
    meta = pad_decode_metadata(buffers, **step)
    assert lists(meta, fields) == {name: after for name, (_, after) in fields.items()}
    hwsafe.check_decode_metadata(meta)


@clause("decode.padding")
@pytest.mark.parametrize("case", ["P4", "P6", "P16"])
def test_nan_in_pad_rows_is_overwritten(case):
    real = {"P4": [1.0, 4.0, 2.0], "P6": [3.0], "P16": [1.0, 4.0]}[case]
    rows = torch.tensor(real + [math.nan] * (4 - len(real)))[:, None].repeat(1, 3).bfloat16()
    control(
        bool((rows * (torch.arange(4) < len(real))[:, None]).max().isnan()), "NaN times a zero mask"
    )
    output, experts = Guarded(rows), Guarded(torch.full((2, 4, 3), 10**9))
    buffers = DecodeBuffers(
        "vllm", output=Extra(output.tensor), experts=Extra(experts.tensor, "request", 1, -1)
    )
    meta = pad_decode_metadata(buffers, num_reqs=len(real), padded_tokens=4)
    assert output.read()[:, 0].tolist() == real + [0] * (4 - len(real))
    assert experts.read()[1, :, 2].tolist() == [10**9] * len(real) + [-1] * (4 - len(real))
    hwsafe.check_decode_metadata(meta)


@clause("decode.derived")
@pytest.mark.parametrize(
    ("layout", "wanted"),
    [
        (
            "vllm",
            {
                "query_start_loc": [0, 1, 2, 3, 3],
                "seq_lens": [5, 17, 32, 0],
                "slot_mapping": [116, 144, 111, -1],
                "positions": [4, 16, 31, 0],
                "block_table": [[7, 0], [3, 9], [4, 6], [0, 0]],
                "kv_indptr": [0, 1, 3, 5, 5],
                "kv_indices": [7, 3, 9, 4, 6],
                "kv_last_page_lens": [5, 1, 16, 0],
            },
        ),
        (
            "sglang",
            {
                "query_start_loc": [0, 1, 2, 3, 4],
                "seq_lens": [5, 17, 32, 1],
                "slot_mapping": [116, 144, 111, 0],
                "kv_indptr": [0, 5, 22, 54, 55],
                "kv_last_page_lens": [1, 1, 1, 1],
            },
        ),
        (
            "vllm-ascend",
            {
                "query_start_loc": [0, 1, 2, 3, 4],
                "seq_lens": [5, 17, 32, 0],
                "slot_mapping": [116, 144, 111, -1],
            },
        ),
    ],
)
def test_one_batch_in_each_engine(layout, wanted):
    buffers = DecodeBuffers.allocate(
        layout, max_reqs=4, max_tokens=4, max_blocks=2, block_size=16, also=PAGED
    )
    meta = pad_decode_metadata(
        buffers, seq_lens=[5, 17, 32], block_table=[[7], [3, 9], [4, 6]], padded_reqs=4
    )
    assert lists(meta, wanted) == wanted
    assert meta.seq_lens_sum == sum(wanted["seq_lens"])
    hwsafe.check_decode_metadata(meta)


@clause("decode.derived")
@pytest.mark.parametrize(
    ("page_size", "query_len", "wanted"),
    [
        (
            4,
            1,
            {
                "kv_indptr": [0, 2, 3, 3, 3],
                "kv_indices": [7, 2, 5],
                "kv_last_page_lens": [2, 3, 0, 0],
            },
        ),
        (
            1,
            1,
            {
                "kv_indptr": [0, 6, 9, 9, 9],
                "kv_indices": [28, 29, 30, 31, 8, 9, 20, 21, 22],
                "kv_last_page_lens": [1, 1, 0, 0],
                "query_start_loc": [0, 1, 2, 2, 2],
                "slot_mapping": [9, 22, -1, -1],
                "sparse_kv_indptr": [0, 4, 7, 7, 7],
                "sparse_kv_last_page_lens": [1] * 4,
            },
        ),
        (
            1,
            2,
            {
                "query_start_loc": [0, 2, 4, 4, 4],
                "slot_mapping": [8, 9, 21, 22, -1, -1, -1, -1],
                "sparse_kv_indptr": [0, 4, 8, 10, 13, 13, 13, 13, 13],
                "sparse_kv_last_page_lens": [1] * 8,
                "token_query_start_loc": list(range(9)),
                "token_to_request": [0, 0, 1, 1, 0, 0, 0, 0],
            },
        ),
    ],
)
def test_atoms_dense_and_sparse_fields(page_size, query_len, wanted):
    buffers = DecodeBuffers.allocate(
        "atom",
        max_reqs=4,
        max_tokens=8,
        max_blocks=2,
        block_size=4,
        page_size=page_size,
        sparse_topk=4,
        also=PAGED + SPARSE,
    )
    meta = pad_decode_metadata(
        buffers, seq_lens=[6, 3], query_lens=query_len, block_table=[[7, 2], [5]], padded_reqs=4
    )
    assert lists(meta, wanted) == wanted
    hwsafe.check_decode_metadata(meta)


@clause("decode.derived")
def test_the_indexers_expansion():
    buffers = DecodeBuffers.allocate(
        "atom", max_reqs=4, max_tokens=8, max_blocks=1, also=["token_seq_lens", "token_block_table"]
    )
    meta = pad_decode_metadata(
        buffers,
        seq_lens=[9, 5, 20],
        query_lens=[2, 1, 3],
        block_table=[[4], [5], [6]],
        padded_tokens=8,
    )
    assert meta.token_seq_lens.cpu().tolist() == [8, 9, 5, 18, 19, 20, 0, 0]
    assert meta.token_block_table.cpu().flatten().tolist() == [4, 4, 5, 6, 6, 6, 0, 0]


@clause("decode.derived")
def test_ascends_host_lists_and_capture_sizes():
    buffers = DecodeBuffers.allocate(
        "vllm-ascend", max_reqs=3, max_tokens=64, capture_sizes=[64, 8, 20]
    )
    meta = pad_decode_metadata(buffers, seq_lens=np.array([5742, 4700]), query_lens=[4, 6])
    assert (meta.actual_seq_lengths_q, meta.seq_lens_list) == ([4, 10, 20], [5742, 4700, 0])
    meta = pad_decode_metadata(buffers, seq_lens=[9, 6, 4], query_lens=[3, 2, 1])
    assert (meta.actual_seq_lengths_q, meta.seq_lens_list, meta.num_rows) == (
        [3, 5, 6, 8],
        [9, 6, 4, 1],
        4,
    )
    hwsafe.check_decode_metadata(meta)


@clause("decode.derived")
def test_kv_groups_mirrors_and_multimodal_positions():
    mirror = np.full(4, 99, np.int64)
    buffers = DecodeBuffers.allocate(
        "sglang",
        max_reqs=4,
        max_tokens=4,
        max_blocks=3,
        block_size=[4, 16] * 20,
        mirrors={"seq_lens": mirror},
        positions=on_device(torch.full((3, 4), 99)),
    )
    meta = pad_decode_metadata(
        buffers, seq_lens=[9], block_table=[[[5, 6, 7]], [[2]]] * 20, padded_tokens=3
    )
    assert [slots.cpu().tolist() for slots in meta.slot_mapping] == [[28, 0, 0], [40, 0, 0]] * 20
    assert meta.positions.cpu().tolist() == [[8, 0, 0]] * 3
    assert mirror.tolist() == [9, 1, 1, 99]

    mirror[:2] = [7, 8]
    meta = pad_decode_metadata(
        buffers, num_reqs=2, padded_tokens=4, seq_lens=on_device([6, 8], torch.int32)
    )
    assert (meta.seq_lens.cpu().tolist(), meta.seq_lens_list[1:]) == ([6, 8, 1, 1], [8, 1, 1])


@clause("decode.padding")
@pytest.mark.parametrize("stride", [1, 2])
def test_pad_values_keep_their_sign(stride):
    offsets = Guarded(torch.tensor([0, 2**31 - 2, 0, 0], dtype=torch.int32), [stride])
    scales = hwsafe.Extra(on_device([1.0] * 3), fill=-0.0)
    buffers = hwsafe.DecodeBuffers("sglang", kv_indptr=offsets.tensor, scales=scales)
    meta = pad_decode_metadata(buffers, **counts(1, 1, 3, 3))
    assert offsets.read().tolist() == [0, 2**31 - 2, 2**31 - 1, 2**31 - 1]
    assert meta.scales.cpu().signbit().tolist() == [False, True, True]


@clause("decode.padding")
def test_given_values_are_neither_raced_nor_wrapped():
    buffers = bound(
        "sglang", kv_indices=list(range(10, 18)), kv_indptr=[0, 1, 2, 2, 2], input_ids=[0] * 4
    )
    step = counts(2, 2, 4, 4)
    meta = pad_decode_metadata(
        buffers, **step, kv_indptr=[0, 3, 5], input_ids=on_device([2**32 + 5, 6])
    )
    assert meta.kv_indices.cpu().tolist() == [10, 11, 12, 13, 14, 0, 0, 17]
    assert meta.input_ids.cpu().tolist() == [2**31 - 1, 6, 0, 0]
    with pytest.raises(hwsafe.ArgumentError, match="overlap"):
        pad_decode_metadata(buffers, **step, input_ids=buffers.input_ids[1:3])
    meta.input_ids.unsqueeze_(0)
    assert pad_decode_metadata(buffers, **step).input_ids.shape == (4,)


@clause("decode.padding")
@pytest.mark.parametrize("layout", ["vllm", "sglang", "vllm-ascend", "atom"])
def test_a_dummy_batch_touches_only_pad_places(layout):
    buffers = DecodeBuffers.allocate(
        layout, max_reqs=4, max_tokens=8, max_blocks=2, block_size=4, page_size=4, also=PAGED
    )
    pad_decode_metadata(
        buffers, seq_lens=[8] * 4, query_lens=2, block_table=np.arange(1, 9).reshape(4, 2)
    )
    meta = hwsafe.dummy_decode_metadata(buffers, padded_reqs=3, padded_tokens=7)
    assert lists(
        meta, ["query_start_loc", "seq_lens", "slot_mapping", "kv_indptr", "block_table"]
    ) == {
        "query_start_loc": [0, 2, 4, 7],
        "seq_lens": [2, 2, 3],
        "slot_mapping": [buffers.layout.slot] * 7,
        "kv_indptr": [0, 1, 2, 3],
        "block_table": [[0, 0]] * 3,
    }
    assert (meta.actual_seq_lengths_q, meta.seq_lens_list) == ([2, 4, 7], [2, 2, 3])
    hwsafe.check_decode_metadata(meta)
