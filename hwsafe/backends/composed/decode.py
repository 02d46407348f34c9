"""Moving decode metadata that the host has worked out, and the steps that need a device value.

Each target and table has one entry on its first axis.
"""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from hwsafe.backends.composed import indexing

_Array = npt.NDArray[Any]


def upload(target: Tensor, values: _Array) -> None:
    target.copy_(_pinned(values).view(target.shape), non_blocking=True)


def copy_rows(target: Tensor, source: Tensor, fill: int) -> None:
    """Columns that `source` lacks get `fill`."""
    source = source.flatten(1)
    if source.numel() < target.numel():
        wide = target.new_empty(target.shape).flatten(1).fill_(fill)
        _store(wide[:, : source.shape[1]], source)
        source = wide
    _store(target, source)


def count_from(offsets: Tensor, last: Tensor) -> None:
    _store(offsets, offsets.long() + last.long())


def select_rows(table: Tensor, requests: _Array) -> Tensor:
    return table.index_select(0, _beside(table, requests))


def locate(
    target: Tensor, table: Tensor, requests: _Array, indices: _Array, per_block: int, fill: int
) -> None:
    """`Padding::locate` of csrc/kernels/decode.h, for a block table that is on the device."""
    columns, within = np.divmod(indices, per_block)
    cells = requests.astype(np.int64) * table[0].numel() + columns
    places = _beside(table, np.stack([cells, within]))
    blocks = table.flatten().index_select(0, places[0]).long()
    _store(target, (blocks * per_block + places[1]).masked_fill_(blocks < 0, fill))


def fill_after(target: Tensor, first: Tensor, count: int, fill: int) -> None:
    """Fills those of `count` entries from `first` on that exist, unless `first` is negative."""
    first = first.flatten().long()
    entries = torch.arange(count, device=target.device) + first
    values = target.new_empty((count, *target.shape[1:])).fill_(fill)
    indexing.put(target, entries.masked_fill_(first < 0, -1), values, None)


def _store(target: Tensor, values: Tensor) -> None:
    """As `Grid::store` does, this keeps a value that is too large from wrapping."""
    if target.dtype == torch.int32 and values.dtype == torch.int64:
        values = values.clamp(-(2**31), 2**31 - 1)
    target.copy_(values.reshape(target.shape))


def _pinned(values: _Array) -> Tensor:
    """Torch reuses this memory only once a copy from it has finished."""
    return torch.from_numpy(values).pin_memory()


def _beside(tensor: Tensor, values: _Array) -> Tensor:
    return _pinned(values).to(tensor.device, non_blocking=True)
