"""Asking the garbage collector what else uses a tensor's storage. Answers are by storage id."""

import gc
from collections.abc import Sequence
from typing import cast

from torch import Tensor

from hwsafe import _torch


def views(tensors: Sequence[Tensor]) -> dict[int, list[Tensor]]:
    """Every tensor that Python knows on these storages, for a torch that cannot move them."""
    return _views_among(gc.get_objects(), tensors) if tensors else {}


def numpy_exports(tensors: Sequence[Tensor]) -> dict[int, list[object]]:
    """Objects that live at least as long as any NumPy array that was made from these storages.

    An array holds a tensor of its own, and is itself unknown to the collector. So that tensor is
    among those to which nothing seems to refer.
    """
    suspects = [tensor for tensor in tensors if _may_be_exported(tensor)]
    if not suspects:
        return {}
    objects = gc.get_objects()
    known = _views_among(objects, suspects)
    every = [view for own in known.values() for view in own]
    bases = {id(_torch.base_of(view)) for view in every}
    unheld = {id(view) for view in every}.difference(bases, map(id, gc.get_referents(*objects)))

    exports: dict[int, list[object]] = {}
    for key, own in known.items():
        storage = own[0].untyped_storage()
        exports[key] = [view for view in own if id(view) in unheld]
        # Where gc.freeze hides some tensors, only the storage is sure to outlive them.
        if _torch.CAN_SWAP_MEMORY and _torch.storage_holders(storage) > len(own) + 1:
            exports[key].append(storage)
    return exports


def _may_be_exported(tensor: Tensor) -> bool:
    """An export fixes a storage's size, though so does torch.load."""
    storage = tensor.untyped_storage()
    return tensor.is_cpu and not storage.resizable() and _torch.storage_holders(storage) > 2


def _views_among(objects: Sequence[object], tensors: Sequence[Tensor]) -> dict[int, list[Tensor]]:
    found = {_torch.storage_id(tensor.untyped_storage()): [tensor] for tensor in tensors}
    for one in objects:
        # Unlike isinstance, this never runs a proxy's code.
        if issubclass(type(one), Tensor) and _torch.has_storage(view := cast(Tensor, one)):
            own = found.get(_torch.storage_id(view.untyped_storage()))
            if own is not None and view is not own[0]:
                own.append(view)
    return found
