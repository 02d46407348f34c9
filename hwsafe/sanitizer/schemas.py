"""What an operator does with each argument, worked out once from its schema."""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hwsafe import _torch
from hwsafe.sanitizer import ids


class Access(enum.Enum):
    """Whether the old values matter, and whether they change."""

    READ = enum.auto()
    GLANCE = enum.auto()  # Reads some elements, and nothing says which.
    UPDATE = enum.auto()
    OVERWRITE = enum.auto()


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


# Schemas do not tell these from operators that read their arguments,
_SHAPE_ONLY = _aten(
    "_unsafe_view unsafe_split unsafe_split_with_sizes is_pinned is_same_size is_set_to "
    "record_stream resize resize_as set new_empty new_empty_strided new_zeros new_ones new_full "
    "sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous size stride numel dim "
    "is_contiguous _has_compatible_shallow_copy_type"
)
# nor these from `add_`, which needs the old values.
_OVERWRITING = _aten(
    "copy _foreach_copy fill zero _foreach_zero masked_fill masked_scatter fill_diagonal normal "
    "uniform random exponential bernoulli cauchy geometric log_normal index_copy index_fill "
    "index_put _index_put_impl scatter put"
)
_BROADCAST = "c10d::broadcast"
_RECEIVING = frozenset({_BROADCAST, "c10d::recv", "c10d::recv_any_source"})
_CHOOSING = _aten("where masked_fill masked_select take")
_UNINITIALISED = _aten("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
# These return only once the current stream has got that far.
_WAITING = _aten(
    "_local_scalar_dense nonzero equal allclose masked_select bincount _unique2 unique_dim "
    "unique_consecutive lift_fresh"
)


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    operands: tuple[tuple[int, str, Access], ...] = ()
    composite: Callable[..., Any] | None = None
    selector: ids.Selector | None = None
    selects_only: bool = False  # It touches no other element of its first argument.
    allocates: bool = False
    initialises: bool = False
    waits: bool = False
    collective: bool = False
    calls_others: bool = False  # It is a composite, or not one of torch's own.

    def tensors(
        self, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> Iterator[tuple[Tensor, Access]]:
        sends = self.name == _BROADCAST and _is_root(*arguments[1:3])
        for place, name, access in self.operands:
            value = arguments[place] if place < len(arguments) else keywords.get(name)
            for tensor in flatten(value):
                yield tensor, Access.READ if sends else access


def _is_root(group: Any, root: int) -> bool:
    return torch.distributed.ProcessGroup.unbox(group).rank() == root


def flatten(value: object) -> Sequence[Tensor]:
    if isinstance(value, Tensor):
        return (value,)
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in flatten(part)]
    return ()


@functools.cache
def describe(operator: Any) -> Operator:
    if (schema := _torch.schema_of(operator)) is None:
        return Operator(operator.name())
    name = schema.name.removesuffix("_")
    in_place_view = torch.Tag.inplace_view in operator.tags
    shape_only = in_place_view or name in _SHAPE_ONLY or name.endswith("_like")
    operands = tuple(
        (place, argument.name, access)
        for place, argument in enumerate(schema.arguments)
        if "Tensor" in str(argument.type) and (access := _access(name, argument, shape_only))
    )
    fresh = any(result.alias_info is None for result in schema.returns)
    composite = _torch.composite_kernel(operator)
    return Operator(
        name,
        operands,
        composite=composite,
        selector=ids.GATHERS.get(name) or ids.SCATTERS.get(name),
        selects_only=name in ids.GATHERS or (name in ids.SCATTERS and not fresh),
        # `torch.tensor` builds its result unseen, and then passes it through lift_fresh.
        allocates=name == "aten::lift_fresh" or (fresh and "unsafe_" not in name),
        initialises=name not in _UNINITIALISED,
        waits=name in _WAITING,
        collective="c10d" in name,
        calls_others=composite is not None or not name.startswith("aten::"),
    )


def _access(name: str, argument: Any, shape_only: bool) -> Access | None:
    alias, builtin = argument.alias_info, name.startswith("aten::")
    if shape_only and not argument.is_out:
        return None
    # The schemas of collectives do not mark what they write.
    if name in _RECEIVING or (name.startswith("c10d::") and argument.name.startswith("output")):
        return Access.OVERWRITE
    if alias is None:
        return Access.READ if builtin and name not in _CHOOSING else Access.GLANCE
    if not alias.is_write:
        return None  # A view.
    overwrites = argument.is_out or name in _OVERWRITING or not builtin
    return Access.OVERWRITE if overwrites else Access.UPDATE
