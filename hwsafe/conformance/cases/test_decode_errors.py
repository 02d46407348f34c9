"""Steps and buffers that are refused, and the faults that the checker names."""

import numpy as np
import pytest
import torch

import hwsafe
from hwsafe import DecodeBuffers, Extra, Layout, pad_decode_metadata
from hwsafe.conformance.cases.test_decode_cases import PAGED, SPARSE, counts, rejected
from hwsafe.conformance.harness import Guarded, on_device

clause = pytest.mark.clause


@clause("decode.errors")
@pytest.mark.parametrize(
    ("layout", "arguments", "error", "message"),
    [
        (
            "vllm-ascend",
            counts(4, 5, 4, 8),
            ValueError,
            "query_start_loc has 5 entries but 5 rows",
        ),  # P2
        ("vllm", counts(4, 4, 8, 8), ValueError, "query_start_loc has 5 entries .* need 9"),  # P17
        (
            "vllm",
            {"seq_lens": [66]},
            ValueError,
            "4 blocks of 16 for request 0, whose length 66 needs 5",
        ),  # G15
        ("vllm", {"seq_lens": [17], "block_table": [[1]]}, ValueError, "1 blocks of 16"),
        ("vllm", {"seq_lens": [1], "block_table": [[1] * 5]}, ValueError, "room for 4"),
        ("vllm", counts(1, 1, 1, 9), ValueError, "slot_mapping has 8 entries"),
        ("vllm", counts(3, 3, 2, 4), ValueError, "do not fit"),
        ("vllm", counts(3, 5, 4, 4), ValueError, "do not fit"),
        ("vllm", counts(-1, 0, 4, 4), ValueError, "num_reqs is -1"),
        ("vllm", counts(0, 2, 4, 4), ValueError, "no request"),
        ("vllm", counts(1.0, 1, 4, 4), TypeError, "num_reqs must be an int"),
        ("vllm", counts(1, 1, 4, 2**40), ValueError, "padded_tokens is"),
        ("vllm", {"num_reqs": 1, "num_tokens": 9}, ValueError, "largest capture size, 8"),
        ("sglang", counts(1, 1, 3, 4), ValueError, "cannot be shared equally"),
        ("vllm", {}, ValueError, "give num_reqs"),
        ("vllm", {"num_reqs": 1, "seq_lens": [4]}, ValueError, "leave num_reqs out"),
        ("vllm", {"seq_lens": [4], "query_lens": [5]}, ValueError, "request 0 has query length 5"),
        ("vllm", {"seq_lens": [4], "query_lens": [1, 1]}, ValueError, "has 2 entries"),
        ("vllm", {"seq_lens": [2**31]}, ValueError, "does not fit int32"),
        ("vllm", {"seq_lens": [1.5]}, TypeError, "integer"),
        (
            "vllm",
            {"seq_lens": [4], "slot_mapping": [1, 2]},
            ValueError,
            "given 2 entries but the step has 1",
        ),
        ("vllm", {"seq_lens": [4], "block_table": [["a"]]}, TypeError, "integer"),
        ("vllm", {"seq_lens": [4], "query_start_loc": [0, 5]}, ValueError, "follows from"),
        ("vllm", {"seq_lens": [4], "typo": [1]}, ValueError, "'typo' is not among"),
    ],
)
def test_a_bad_step_writes_nothing(layout, arguments, error, message):
    shapes = {"query_start_loc": [5], "seq_lens": [4], "block_table": [4, 4], "slot_mapping": [8]}
    guarded = {
        name: Guarded(torch.full(shape, 7, dtype=torch.int32)) for name, shape in shapes.items()
    }
    buffers = DecodeBuffers(
        layout, block_size=16, capture_sizes=[4, 8], **{k: v.tensor for k, v in guarded.items()}
    )
    with pytest.raises(error, match=message) as raised:
        pad_decode_metadata(buffers, **arguments)
    assert isinstance(raised.value, hwsafe.Error)
    assert all(one.unchanged() for one in guarded.values())


@clause("decode.errors")
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda t: DecodeBuffers("tgi", seq_lens=t), ValueError, "'vllm', 'sglang'"),
        (lambda t: DecodeBuffers("vllm"), ValueError, "no buffer"),
        (lambda t: DecodeBuffers("vllm", seq_len=t), TypeError, "not one of the fields"),
        (lambda t: DecodeBuffers("vllm", seq_lens=[1]), TypeError, "must be a tensor"),
        (lambda t: DecodeBuffers("vllm", seq_lens=t.view(torch.float64)), TypeError, "has dtype"),
        (lambda t: DecodeBuffers("vllm", block_table=t), ValueError, "must have 2 axes"),
        (
            lambda t: DecodeBuffers("vllm", seq_lens=t, positions=t.to("meta")),
            ValueError,
            "is on meta",
        ),
        (lambda t: DecodeBuffers("vllm", kv_indptr=t), ValueError, "block_size or page_size"),
        (lambda t: DecodeBuffers("atom", sparse_kv_indptr=t), ValueError, "sparse_topk"),
        (
            lambda t: DecodeBuffers("vllm", seq_lens=t, block_size=16, page_size=3),
            ValueError,
            "divide",
        ),
        (
            lambda t: DecodeBuffers("vllm", block_table=[t[None]] * 2, slot_mapping=t),
            ValueError,
            "2 block tables",
        ),
        (
            lambda t: DecodeBuffers("vllm", seq_lens=t, mirrors={"seq_lens": np.zeros(3, int)}),
            ValueError,
            "mirror",
        ),
        (lambda t: DecodeBuffers("vllm", own=Extra(t, axis=1)), ValueError, "no axis 1"),
        (lambda t: DecodeBuffers("vllm", own=Extra(t, fill=0.5)), ValueError, "cannot hold"),
        (lambda t: Layout.preset("vllm").derive(slots=0), ValueError, "'slots' is not one of"),
    ],
)
def test_bad_buffers_are_refused(make, error, message):
    with pytest.raises(error, match=message) as raised:
        make(on_device([1, 2, 3, 4]))
    assert isinstance(raised.value, hwsafe.Error)


@clause("decode.check")
@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        (
            "sparse_kv_last_page_lens",
            0,
            13,
            r"sparse_kv_last_page_lens\[0\] is 13.*dense lengths",
        ),  # P18
        ("sparse_kv_indptr", slice(1, None), 13, r"sparse_kv_indptr\[1\] is 13.*at most 8"),
        ("query_start_loc", 0, 1, r"query_start_loc\[0\] is 1.*start at zero"),
        ("query_start_loc", 4, 1, r"query_start_loc\[4\] is 1.*must not fall"),
        ("query_start_loc", 4, 3, r"query_start_loc\[4\] is 3.*pad rows are empty"),
        ("seq_lens", 1, 0, r"seq_lens\[1\] is 0.*counts this step's tokens"),
        ("seq_lens", 3, 9, r"seq_lens\[3\] is 9, but must be 0"),
        ("seq_lens", 0, 33, r"seq_lens\[0\] is 33.*room for 2 blocks"),
        ("block_table", (1, 1), -1, r"block_table\[1, 1\] is -1.*reads that block"),
        ("block_table", (3, 1), 5, r"block_table\[3, 1\] is 5, but must be 0"),
        ("slot_mapping", 3, 12, r"slot_mapping\[3\] is 12, but must be -1"),
        ("slot_mapping", 1, 28, r"slot_mapping\[1\] is 28.*earlier entry"),
        ("state_indices", 1, 0, r"state_indices\[1\] is 0.*pad entries write there"),
        ("kv_indptr", slice(2, None), 4, r"kv_indptr\[2\] is 4, but must be 3"),
        ("kv_last_page_lens", 2, 1, r"kv_last_page_lens\[2\] is 1, but must be 0"),
        ("token_to_request", 1, 0, r"token_to_request\[1\] is 0, but must be 1"),
        # What vLLM leaves stale or negative on purpose.
        ("block_table", (0, 1), -7, None),
        ("input_ids", 3, 99, None),
        ("positions", 3, 99, None),
        ("slot_mapping", 0, -1, None),
    ],
)
def test_the_checker(name, index, value, message):
    buffers = DecodeBuffers.allocate(
        "vllm",
        max_reqs=4,
        max_tokens=4,
        max_blocks=2,
        block_size=16,
        sparse_topk=8,
        also=PAGED + SPARSE,
    )
    meta = pad_decode_metadata(
        buffers, seq_lens=[13, 20], block_table=[[1], [2, 3]], state_indices=[4, 5], padded_reqs=4
    )
    hwsafe.check_decode_metadata(meta)
    changed = getattr(buffers, name).cpu()
    changed[index] = value
    getattr(buffers, name).copy_(changed)
    if message is None:
        assert not rejected(meta)
    else:
        with pytest.raises(hwsafe.MetadataError, match=message):
            hwsafe.check_decode_metadata(meta)
