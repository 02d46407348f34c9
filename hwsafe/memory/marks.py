"""What `preserve` and `scrub_on_wake` have said of single tensors.

Marks belong to a storage, and lapse when it is freed. `adopt` carries them to its new memory.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from hwsafe import _torch
from hwsafe.fills import Pattern
from hwsafe.memory.spans import Integers


@dataclass(frozen=True)
class Fate:
    """Bytes are kept, or wake as `pattern`, or else as `policy`, or else as their region does."""

    keep: bool = False
    pattern: Pattern | None = None
    policy: str | None = None


KEEP, SCRUB = Fate(keep=True), Fate()


class Mark(NamedTuple):
    runs: Integers
    fate: Fate
    address: int  # Of the storage's memory when the mark was made.


# By storage and then by view, oldest first, since a later mark overrides an earlier one.
_Marks = dict[Hashable, Mark]
_marked: dict[int, tuple["weakref.ref[torch.UntypedStorage]", _Marks]] = {}


def _marks_of(storage: torch.UntypedStorage) -> _Marks:
    key, table = _torch.storage_id(storage), _marked
    if key not in table:
        table[key] = (weakref.ref(storage, lambda _: table.pop(key, None)), {})
    return table[key][1]


def mark(tensor: torch.Tensor, runs: Integers, fate: Fate) -> None:
    storage = tensor.untyped_storage()
    view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.element_size())
    own = _marks_of(storage)
    own.pop(view, None)
    own[view] = Mark(runs, fate, storage.data_ptr())


def _in_force(storage: torch.UntypedStorage, own: _Marks) -> _Marks:
    """After a resize has replaced the memory, only keeping is sure to lose nothing."""
    address = storage.data_ptr()
    return {view: m for view, m in own.copy().items() if m.fate.keep or m.address == address}


def take(storage: torch.UntypedStorage) -> _Marks:
    return _in_force(storage, _marked.pop(_torch.storage_id(storage), (None, {}))[1])


def give(storage: torch.UntypedStorage, taken: _Marks) -> None:
    for view, one in taken.items():
        _marks_of(storage)[view] = one._replace(address=storage.data_ptr())


def marked(device: torch.device) -> list[tuple[Integers, Fate]]:
    """The addresses that have a mark on `device` now."""
    found = []
    for reference, own in _marked.copy().values():
        if (storage := reference()) is not None and storage.device == device:
            for runs, fate, _ in _in_force(storage, own).values():
                found.append((np.minimum(runs, storage.nbytes()) + storage.data_ptr(), fate))
    return found
