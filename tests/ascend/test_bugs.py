"""Two bugs of vllm-ascend, each unprotected and protected."""

import pytest
import torch

import hwsafe
from hwsafe.conformance.harness import on_device


def sample(hand_over):
    """vllm-ascend#13394: noise from a side stream is recycled while the main one divides by it."""
    probabilities, side = on_device([0.1, 0.7, 0.2, 0.0]), torch.npu.Stream()
    with torch.npu.stream(side):
        noise = torch.ones(4, device="npu")
    hand_over(noise, side)
    token = (probabilities / noise).argmax()
    del noise
    with torch.npu.stream(side):
        torch.full((4,), -1.0, device="npu")
    side.synchronize()
    return token.item()


def test_13394_sampling_picks_a_masked_token_unless_the_noise_is_kept_alive():
    assert sample(lambda noise, side: torch.npu.current_stream().wait_stream(side)) == 3
    assert sample(lambda noise, side: hwsafe.stream_keepalive(noise, after=side)) == 1


def test_7290_the_dummy_request_gets_a_length_of_its_own():
    """Three requests of two tokens, in a graph of ten. The last step had a fourth request."""
    step = {"num_reqs": 3, "num_tokens": 6, "padded_tokens": 10}
    offsets, lengths = (on_device(v, torch.int32) for v in ([0, 2, 4, 6, 8], [50, 40, 70, 48]))
    buffers = hwsafe.DecodeBuffers("vllm-ascend", query_start_loc=offsets, seq_lens=lengths)

    # The engine appended a dummy request to the offsets alone.
    offsets[4:].fill_(10)
    with pytest.raises(hwsafe.MetadataError, match="seq_lens"):  # The target's tail was stale,
        hwsafe.check_decode_metadata(hwsafe.view_decode_metadata(buffers, **step))
    short = hwsafe.DecodeBuffers("vllm-ascend", query_start_loc=offsets, seq_lens=lengths[:3])
    with pytest.raises(hwsafe.MetadataError, match="seq_lens"):  # and the drafter's list one short.
        hwsafe.check_decode_metadata(hwsafe.view_decode_metadata(short, **step))

    hwsafe.check_decode_metadata(hwsafe.pad_decode_metadata(buffers, **step))
    assert lengths.cpu().tolist() == [50, 40, 70, 0]
    meta = hwsafe.pad_decode_metadata(
        buffers, seq_lens=[50, 40, 70], query_lens=2, padded_tokens=10
    )
    assert (meta.actual_seq_lengths_q, meta.seq_lens_list) == ([2, 4, 6, 10], [50, 40, 70, 0])
