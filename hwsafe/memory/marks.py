"""What `preserve` and `scrub_on_wake` have said of single tensors.

A mark belongs to a storage, not to an address: it follows the storage into another region, and
lapses when the storage is freed.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass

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

# Oldest first, since a later mark overrides an earlier one.
_marks: dict[Hashable, tuple["weakref.ref[torch.UntypedStorage]", Integers, Fate]] = {}


def mark(tensor: torch.Tensor, runs: Integers, fate: Fate) -> None:
    storage = tensor.untyped_storage()
    view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.element_size())
    key = (_torch.storage_id(storage), *view)
    _marks.pop(key, None)
    _marks[key] = (weakref.ref(storage, lambda _, marks=_marks: marks.pop(key, None)), runs, fate)  # type: ignore[misc]


def marked(device: torch.device) -> list[tuple[Integers, Fate]]:
    """The addresses that have a mark on `device` now."""
    found = []
    for reference, runs, fate in _marks.copy().values():
        if (storage := reference()) is not None and storage.device == device:
            found.append((np.minimum(runs, storage.nbytes()) + storage.data_ptr(), fate))
    return found
