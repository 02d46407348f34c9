"""How vLLM and SGLang divide a vocabulary between tensor-parallel ranks."""

from numbers import Integral
from typing import NamedTuple

from hwsafe.errors import ArgumentError


class VocabShard(NamedTuple):
    """The height of a rank's table, and the `ranges` that `masked_gather` takes for it."""

    num_rows: int
    ranges: tuple[tuple[int, int, int], ...]


def vocab_shard(
    vocab_size: int, rank: int, world_size: int, *, added: int = 0, pad_to: int = 64
) -> VocabShard:
    """The shard of `rank`: its part of the original ids, then of the `added` (LoRA) ids after them.

    Each kind is padded to a multiple of `pad_to` and split evenly, so a shard may have unused rows.
    """
    least = {"vocab_size": 0, "rank": 0, "world_size": 1, "added": 0, "pad_to": 1}
    for name, value in zip(least, (vocab_size, rank, world_size, added, pad_to), strict=True):
        if not isinstance(value, Integral) or value < least[name]:
            raise ArgumentError(
                f"vocab_shard: {name} is {value!r} but must be an integer of at least {least[name]}"
            )
    if rank >= world_size:
        raise ArgumentError(f"vocab_shard: rank is {rank} but world_size is only {world_size}")

    ranges = []
    first_id = first_row = 0
    for count in (vocab_size, added):
        padded = -(-count // pad_to) * pad_to
        share, left_over = divmod(padded, world_size)
        if left_over:
            raise ArgumentError(
                f"vocab_shard: {padded} padded ids cannot be split between {world_size} ranks; "
                f"make pad_to a multiple of world_size"
            )
        start, end = (first_id + min(place * share, count) for place in (rank, rank + 1))
        ranges.append((start, end, first_row))
        first_id += count
        first_row += share
    return VocabShard(first_row, tuple(ranges))
