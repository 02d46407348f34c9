"""Gather, put and repeat. Rows are words of int32 or int8, so every dtype keeps its bits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# The first id, how many there are (at least one), and the first row.
Range = tuple[int, int, int]


def gather(
    table: Tensor,
    ids: Tensor,
    ranges: Sequence[Range],
    fill: bytes,
    out: Tensor,
    misses: Tensor | None,
) -> None:
    if not len(ids):
        return
    rows, bad = _rows_of(ids, ranges)
    if misses is not None:
        misses.add_(bad.sum())
    if not out.numel():
        return
    if ranges:
        torch.index_select(table, 0, rows, out=out)
    words = _period(np.frombuffer(fill, f"i{out.itemsize}").tolist())
    for phase, word in enumerate(words):
        out[..., phase :: len(words)].masked_fill_(_for_rows(bad, out), word)


def put(table: Tensor, ids: Tensor, values: Tensor, misses: Tensor | None) -> None:
    """`index_copy_` can skip no row and keeps no order, so all writes to a row are made equal."""
    if not (count := len(ids)):
        return
    rows, bad = _rows_of(ids, _whole(table))
    if misses is not None:
        misses.add_(bad.sum())
    if not table.numel():
        return
    # Keys order the good ids by row and then by position, which needs no stable sort.
    starts = rows * count
    keys, order = (starts + _numbers(count, ids)).masked_fill_(bad, -1).sort()
    # A good id takes the last write to its row, and a bad one the last write of all.
    ends = (starts + count).masked_fill_(bad, len(table) * count)
    winners = order.index_select(0, torch.searchsorted(keys, ends) - 1)
    # Without one good id there is no write to repeat, and a row gets its own bytes back.
    none_good = keys[-1:] < 0
    targets = rows.index_select(0, winners).masked_fill_(none_good, 0)
    written = torch.where(_for_rows(none_good, table), table[:1], values.index_select(0, winners))
    table.index_copy_(0, targets, written)


def repeat(table: Tensor, repeats: Tensor, limit: int, out: Tensor, misses: Tensor | None) -> None:
    size = len(out)
    if not len(table):
        out.zero_()
        if misses is not None:
            misses.add_(size)
        return
    counts = repeats.long().clamp(0, limit)
    if misses is not None:
        misses.add_((_total(counts, limit) - size).abs())
    if size:
        # Past the last end the search gives one row too many, which the gather fills.
        ends = counts.clamp(0, size).cumsum(0)
        sources = torch.searchsorted(ends, _numbers(size, ends), right=True)
        gather(table, sources, _whole(table), bytes(4), out, None)


def _rows_of(ids: Tensor, ranges: Sequence[Range]) -> tuple[Tensor, Tensor]:
    """A row for each id, which exists if there is any range, and which ids are bad."""
    ids = ids.long()
    if not ranges:
        return ids, torch.ones_like(ids, dtype=torch.bool)
    (first_id, length, first_row), *others = ranges
    # Clamping comes first, so that no id can overflow the subtraction.
    rows = ids.clamp(first_id, first_id + length - 1)
    bad = rows != ids
    if first_id != first_row:
        rows = rows - first_id + first_row
    if not others:
        return rows, bad
    other_rows, other_bad = _rows_of(ids, others)
    return torch.where(bad, other_rows, rows), torch.logical_and(bad, other_bad)


def _total(counts: Tensor, limit: int) -> Tensor:
    """Their sum, up to `limit`. The upper halves show whether the plain sum may have overflowed."""
    past_limit = counts.view(torch.int32)[1::2].sum() >= limit >> 32
    return counts.sum().clamp(0, limit).masked_fill_(past_limit, limit)


def _whole(table: Tensor) -> list[Range]:
    return [(0, len(table), 0)] if len(table) else []


def _numbers(count: int, beside: Tensor) -> Tensor:
    return torch.arange(count, device=beside.device)


def _for_rows(flags: Tensor, rows: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (rows.ndim - 1))


def _period(words: list[int]) -> list[int]:
    half = len(words) // 2
    return _period(words[:half]) if half and words[:half] == words[half:] else words
