"""`masked_gather` and `vocab_shard` beside vLLM's fused kernel and its own division of the ids."""

import pytest
import torch

import hwsafe
from hwsafe.conformance.harness import on_device, random_values

pytest.importorskip("vllm")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="the kernel needs a GPU")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("vocab", "added", "ranks", "width"),
    [(1000, 0, 1, 64), (1000, 10, 2, 129), (32_003, 200, 4, 256), (151_936, 77, 8, 1024)],
)
def test_every_shard_equals_the_fused_kernel(vocab, added, ranks, width, id_dtype, dtype):
    from vllm import _custom_ops
    from vllm.model_executor.layers import vocab_parallel_embedding as layers

    padded = layers.pad_vocab_size(vocab)
    sizes = (layers.pad_vocab_size(padded + added), padded, vocab + added, vocab)
    ids = on_device(torch.randperm(vocab + added + 200) - 100, id_dtype)
    misses = on_device([0])
    for rank in range(ranks):
        theirs = layers.VocabParallelEmbedding._get_indices(*sizes, rank, ranks)
        shard = hwsafe.vocab_shard(vocab, rank, ranks, added=added)
        assert shard.num_rows == theirs.num_elements_padded
        table = on_device(random_values((shard.num_rows, width), dtype))
        wanted = _custom_ops.vocab_parallel_embedding(
            ids,
            table,
            theirs.org_vocab_start_index,
            theirs.org_vocab_end_index,
            theirs.num_org_vocab_padding,
            theirs.added_vocab_start_index,
            theirs.added_vocab_end_index,
        )
        rows = hwsafe.masked_gather(table, ids, ranges=shard.ranges, misses=misses)
        assert torch.equal(rows.view(torch.uint8), wanted.view(torch.uint8))
    assert ranks * len(ids) - misses.item() == vocab + added, "each id has exactly one owner"
