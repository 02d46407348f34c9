"""The fields that hwsafe knows, and how a set of buffers is described to native code."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hwsafe.backends import backend_of
from hwsafe.decode.layout import Layout
from hwsafe.errors import ArgumentError, ArgumentTypeError, choose
from hwsafe.fills import fill_pattern

CALL = "DecodeBuffers"


class Role(enum.IntEnum):
    """In the order of csrc/kernels/decode.h, which gives each role its values."""

    PLAIN = 0
    QUERY_OFFSETS = enum.auto()
    STATE_OFFSETS = enum.auto()
    SEQ_LENS = enum.auto()
    BLOCK_TABLE = enum.auto()
    SLOTS = enum.auto()
    POSITIONS = enum.auto()
    PAGE_OFFSETS = enum.auto()
    PAGE_INDICES = enum.auto()
    LAST_PAGE_LENS = enum.auto()
    SPARSE_OFFSETS = enum.auto()
    SPARSE_LAST_PAGE_LENS = enum.auto()
    TOKEN_OFFSETS = enum.auto()
    TOKEN_REQUESTS = enum.auto()
    TOKEN_SEQ_LENS = enum.auto()
    TOKEN_BLOCK_TABLE = enum.auto()
    IS_PADDING = enum.auto()


class Kind(NamedTuple):
    role: Role
    per: Literal["request", "token", "page"]
    fill: int | str = 0  # A value, or the attribute of a Layout that holds it.
    offsets: int = 0  # 1 for offsets, which have one entry more.
    ndim: int = 1
    per_group: bool = False


KINDS: Mapping[str, Kind] = {
    "query_start_loc": Kind(Role.QUERY_OFFSETS, "request", offsets=1),
    "state_query_start_loc": Kind(Role.STATE_OFFSETS, "request", offsets=1),
    "seq_lens": Kind(Role.SEQ_LENS, "request"),
    "block_table": Kind(Role.BLOCK_TABLE, "request", "block", ndim=2, per_group=True),
    "slot_mapping": Kind(Role.SLOTS, "token", "slot", per_group=True),
    "positions": Kind(Role.POSITIONS, "token", "position"),
    "input_ids": Kind(Role.PLAIN, "token", "input_id"),
    "state_indices": Kind(Role.PLAIN, "request", "state_index"),
    "is_padding": Kind(Role.IS_PADDING, "token", 1),
    "kv_indptr": Kind(Role.PAGE_OFFSETS, "request", offsets=1),
    "kv_indices": Kind(Role.PAGE_INDICES, "page"),
    "kv_last_page_lens": Kind(Role.LAST_PAGE_LENS, "request"),
    "sparse_kv_indptr": Kind(Role.SPARSE_OFFSETS, "token", offsets=1),
    "sparse_kv_last_page_lens": Kind(Role.SPARSE_LAST_PAGE_LENS, "token", 1),
    "token_query_start_loc": Kind(Role.TOKEN_OFFSETS, "token", offsets=1),
    "token_to_request": Kind(Role.TOKEN_REQUESTS, "token"),
    "token_seq_lens": Kind(Role.TOKEN_SEQ_LENS, "token"),
    "token_block_table": Kind(Role.TOKEN_BLOCK_TABLE, "token", "block", ndim=2),
}
# Their real entries are looked up in a block table.
FROM_TABLE = (Role.SLOTS, Role.PAGE_INDICES, Role.TOKEN_BLOCK_TABLE)


@dataclass(frozen=True)
class Extra:
    """A field of the engine's own, with one entry `per` "request" or "token" along `axis`.

    Its pad entries are overwritten with `fill`, so NaN in a padded activation row does not survive.
    """

    tensor: Tensor
    per: str = "token"
    axis: int = 0
    fill: float = 0


class Field(NamedTuple):
    """One buffer: a known field, one KV group's part of it, or an extra."""

    name: str
    label: str  # The name, with the group if there are several.
    group: int
    tensor: Tensor
    kind: Kind
    axis: int
    fill: float | None


def _require_tensor(label: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(f"{CALL}: {label} must be a tensor, not {type(tensor).__name__}")
    return tensor


def known_fields(layout: Layout, name: str, given: object) -> list[Field]:
    kind = KINDS[name]
    grouped = kind.per_group and isinstance(given, list | tuple)
    fill = getattr(layout, kind.fill) if isinstance(kind.fill, str) else kind.fill
    dtypes = (torch.bool,) if kind.role == Role.IS_PADDING else (torch.int32, torch.int64)
    fields = []
    for group, one in enumerate(given if grouped else [given]):  # type: ignore[arg-type, var-annotated, unused-ignore]
        label = f"{name}[{group}]" if grouped else name
        tensor = _require_tensor(label, one)
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise ArgumentTypeError(
                f"{CALL}: {label} has dtype {tensor.dtype} but must be {wanted}"
            )
        # Multimodal positions have a row for each section, and speculation a state for each draft.
        free = name in ("positions", "state_indices") and tensor.ndim == 2
        if tensor.ndim != kind.ndim and not free:
            raise ArgumentError(
                f"{CALL}: {label} has shape {tuple(tensor.shape)} but must have {kind.ndim} axes"
            )
        axis = tensor.ndim - 1 if name == "positions" else 0
        fields.append(Field(name, label, group, tensor, kind, axis, fill))
    return fields


def extra_field(name: str, extra: object) -> Field:
    if not isinstance(extra, Extra):
        raise ArgumentTypeError(
            f"{CALL}: {name!r} is not one of the fields {', '.join(KINDS)}; "
            f"wrap a field of your own in hwsafe.Extra"
        )
    tensor = _require_tensor(name, extra.tensor)
    if not isinstance(extra.axis, int) or not -tensor.ndim <= extra.axis < tensor.ndim:
        raise ArgumentError(f"{CALL}: {name} has {tensor.ndim} axes, and no axis {extra.axis!r}")
    by_token = choose(CALL, f"{name}.per", extra.per, ("request", "token")) == "token"
    kind = Kind(Role.PLAIN, "token" if by_token else "request")
    return Field(name, name, 0, tensor, kind, extra.axis % tensor.ndim, extra.fill)


class Binding:
    """Fields on one device, as the flat lists that native code and the operator take."""

    def __init__(self, fields: Sequence[Field], block_sizes: Sequence[int]) -> None:
        self.fields = list(fields)
        self.device = fields[0].tensor.device
        self.backend = backend_of(CALL, self.device)
        self.native = self.backend.native
        self.tensors = [field.tensor for field in fields]
        self.labels = "\n".join(field.label for field in fields)
        self.places: dict[str, list[int]] = {}
        for place, field in enumerate(fields):
            self.places.setdefault(field.name, []).append(place)

        tables = self.places.get("block_table", [])
        self.specs: list[int] = []  # FieldSpec of csrc/bindings/decode.cpp.
        for field in fields:
            block_size = block_sizes[field.group] if block_sizes else 0
            has_table = tables and (block_size or field.kind.role == Role.TOKEN_BLOCK_TABLE)
            fill = 0 if field.fill is None else field.fill
            word = fill_pattern(f"{CALL}: {field.label}", fill, field.tensor.dtype)[0]
            self.specs += [
                int(field.kind.role),
                int(field.kind.per == "token"),
                field.axis,
                int(field.fill is not None),
                int.from_bytes(
                    word.to_bytes(8, "little")[: field.tensor.itemsize], "little", signed=True
                ),
                block_size,
                tables[field.group] if has_table else -1,
            ]
