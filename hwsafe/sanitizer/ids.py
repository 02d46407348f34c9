"""Operators that take ids: which elements those pick, and whether they are in range."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hwsafe.memory.spans import MAX_RUNS, Integers
from hwsafe.sanitizer.findings import Finding
from hwsafe.sanitizer.sites import Site

_GATHER = "hwsafe.masked_gather(table, ids) gives a row of zeros for such an id"
_PUT = "hwsafe.masked_put(table, ids, rows) skips such an id"


class Selection(NamedTuple):
    """The ids for some axes of an operator's first argument. They broadcast together."""

    ids: dict[int, Integers]
    may_wrap: bool = False  # A negative id counts from the end, as in Python.


def _values(ids: Tensor) -> Integers:
    """Waits for the current stream."""
    return ids.detach().cpu().numpy().astype(np.int64, copy=False)


def _rows(table: Tensor, ids: Tensor, *_: Any) -> Selection:
    return Selection({0: _values(ids)})


def _along(table: Tensor, axis: int, ids: Tensor, *_: Any) -> Selection:
    return Selection({range(table.ndim)[axis]: _values(ids)})


def _along_wrapping(*arguments: Any) -> Selection:
    return _along(*arguments)._replace(may_wrap=True)


def _elements(table: Tensor, axis: int, ids: Tensor, *_: Any) -> Selection:
    grid = dict(zip(range(table.ndim), np.indices(ids.shape, sparse=True), strict=True))
    return Selection(grid | _along(table, axis, ids).ids)


def _subscripts(table: Tensor, subscripts: Sequence[Tensor | None], *_: Any) -> Selection:
    by_axis: list[Integers | None] = []
    for one in subscripts:
        if one is not None and one.dtype in (torch.bool, torch.uint8):
            by_axis += _values(one).nonzero()
        else:
            by_axis.append(None if one is None else _values(one))
    pairs = zip(range(len(by_axis)), table.shape[: len(by_axis)], by_axis, strict=True)
    return Selection({axis: ids for axis, _, ids in pairs if ids is not None}, may_wrap=True)


def _where_true(table: Tensor, mask: Tensor, *_: Any) -> Selection:
    """An axis along which the mask is broadcast is taken whole, and needs no ids."""
    shape = (len(table), *((1,) * (table.ndim - mask.ndim) + tuple(mask.shape))[1:])
    if math.prod(shape) > MAX_RUNS:
        raise ValueError("too ragged to follow")
    ids = np.broadcast_to(mask.cpu().numpy(), shape).nonzero()
    return Selection({axis: own for axis, own in enumerate(ids) if axis == 0 or shape[axis] > 1})


def _masked_rows(table: Tensor, ids: Tensor, ranges: Any = None, *_: Any) -> Selection:
    values, count = _values(ids), len(table)
    triples = np.reshape(ranges, (-1, 3)) if isinstance(ranges, list) else [(0, count, 0)]
    parts = [values[(values >= low) & (values < end)] - low + row for low, end, row in triples]
    rows = np.concatenate([np.zeros(0, np.int64), *parts])
    return Selection({0: rows[(rows >= 0) & (rows < count)]})


Selector = Callable[..., Selection]

# By name, less the underscore of an operator that works in place.
GATHERS: dict[str, Selector] = {
    "aten::embedding": _rows,
    # Some kernels read the ids past the last offset too, though they belong to no bag.
    "aten::_embedding_bag": _rows,
    "aten::_embedding_bag_forward_only": _rows,
    "aten::index_select": _along,
    "aten::gather": _elements,
    "aten::index": _subscripts,
    "hwsafe::masked_gather": _masked_rows,
    "hwsafe::masked_gather_no_grad": _masked_rows,
    "hwsafe::masked_gather_into": _masked_rows,
}
SCATTERS: dict[str, Selector] = {
    "aten::index_add": _along,
    "aten::index_copy": _along,
    "aten::index_reduce": _along,
    "aten::index_fill": _along_wrapping,
    "aten::masked_fill": _where_true,
    "aten::scatter": _elements,
    "aten::scatter_add": _elements,
    "aten::scatter_reduce": _elements,
    "aten::index_put": _subscripts,
    "aten::_index_put_impl": _subscripts,
    "hwsafe::masked_put": _masked_rows,
}


def select(selector: Selector, arguments: Sequence[Any]) -> Selection | None:
    """None if the shapes or types are wrong, which the operator will say better."""
    try:
        selection = selector(*arguments)
        np.broadcast_shapes(*(ids.shape for ids in selection.ids.values()))
    except (IndexError, TypeError, ValueError):
        return None
    return selection


def check_range(name: str, table: Tensor, selection: Selection, site: Site) -> Finding | None:
    for axis, ids in selection.ids.items():
        size = table.shape[axis]
        low = -size if selection.may_wrap else 0
        if ids.size and not low <= ids.min() <= ids.max() < size:
            bad = np.argwhere((ids < low) | (ids >= size))
            return Finding(
                "id-out-of-range",
                f"{name} was given the id {ids[tuple(bad[0])]} at {bad[0].tolist()}, but axis "
                f"{axis} has {size} entries; {len(bad)} of {ids.size} ids are out of range",
                _GATHER if name in GATHERS else _PUT,
                {"used": site},
            )
    return None


def check_repeats(repeats: Tensor, output_size: int | None, site: Site) -> Finding | None:
    counts = _values(repeats)
    if counts.size and counts.min() < 0:
        problem = f"a count of {counts.min()}"
    elif output_size not in (None, counts.sum()):
        problem = f"output_size={output_size}, but repeats that add up to {counts.sum()}"
    else:
        return None
    return Finding(
        "repeats-mismatch",
        f"repeat_interleave was given {problem}",
        "hwsafe.masked_repeat(rows, repeats, output_size) cuts an excess and fills a shortfall",
        {"used": site},
    )
