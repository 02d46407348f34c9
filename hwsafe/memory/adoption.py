"""Moving tensors that already exist into a region."""

import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn.modules import module as modules

from hwsafe import _torch
from hwsafe.containers import tensors_in
from hwsafe.errors import ArgumentError
from hwsafe.memory import aliases, gate, marks, routing, tags
from hwsafe.memory.arena import Arena
from hwsafe.memory.tags import Tag

_CALL = "adopt"
# Torch's cache of the old memory is emptied whenever so much has moved.
_RELEASE_AFTER_BYTES = 16 << 20


def adopt(tag: Tag, tensors: Iterable[Tensor]) -> None:
    with ExitStack() as held:
        by_storage: dict[int, Tensor] = {}
        for tensor in tensors:
            if tensor.device.type != tag.device.type:
                raise ArgumentError(
                    f"{_CALL}: a tensor is on {tensor.device} but region {tag.name!r} is on "
                    f"{tag.device.type}; move it there first"
                )
            home = tags.tag_of(tensor)
            if home is not None and home is not tag:
                held.enter_context(gate.using(home))
                home.require_awake(_CALL)
            # No variable holds the storage, which would keep its old memory to the end.
            if home is not tag and tensor.untyped_storage().nbytes():
                by_storage[_torch.storage_id(tensor.untyped_storage())] = tensor
        # In order of address, the segments that they leave become empty soonest.
        moving = sorted(by_storage.values(), key=lambda one: one.untyped_storage().data_ptr())
        _require_movable([tensor.untyped_storage() for tensor in moving])
        held.enter_context(routing.routed(_CALL, ()))
        _move_all(tag, moving)


def _require_movable(storages: Sequence[torch.UntypedStorage]) -> None:
    if any(one.device.type == "cpu" and one.is_shared() for one in storages):
        raise ArgumentError(f"{_CALL}: a tensor is shared with other processes; adopt a clone")
    for first, second in itertools.pairwise(storages):
        if second.data_ptr() < first.data_ptr() + first.nbytes():
            raise ArgumentError(
                f"{_CALL}: two tensors share memory without being views of one another, as after "
                f"DLPack or NumPy, and would part; adopt the original and make the other anew"
            )


def _move_all(tag: Tag, tensors: Sequence[Tensor]) -> None:
    policy = tag.scrub_policy()
    for device in {tensor.device for tensor in tensors}:
        tag.arena(device).scrub_new_segments(policy)
        tag.backend.synchronize(device)
    exports = aliases.numpy_exports(tensors)
    views = aliases.views([tensor for tensor in tensors if not _moves_in_place(tensor)])
    moved = 0
    for tensor in tensors:
        size, key = tensor.untyped_storage().nbytes(), _torch.storage_id(tensor.untyped_storage())
        own_marks = marks.take(tensor.untyped_storage())
        try:
            _move(tag.arena(tensor.device), tensor, views.pop(key, ()), exports.pop(key, ()))
        finally:
            marks.give(tensor.untyped_storage(), own_marks)
        if (moved := moved + size) >= _RELEASE_AFTER_BYTES or tensor is tensors[-1]:
            tag.backend.empty_cache()
            moved = 0


def _moves_in_place(tensor: Tensor) -> bool:
    """Whether torch can give the storage other memory, which every view of it then sees."""
    return _torch.CAN_SWAP_MEMORY or (not tensor.is_cpu and tensor.untyped_storage().resizable())


def _move(arena: Arena, tensor: Tensor, views: Iterable[Tensor], exports: Iterable[object]) -> None:
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    if not _torch.CAN_SWAP_MEMORY and _moves_in_place(tensor):
        tensor.record_stream(torch.accelerator.current_stream(arena.device))
        # Resizing reallocates and copies, even at the same size.
        routing.allocate(_CALL, arena, size, lambda: storage.resize_(size))
        arena.backend.synchronize(arena.device)
        return
    fresh = routing.allocate(
        _CALL, arena, size, lambda: torch.empty(size, dtype=torch.uint8, device=arena.device)
    ).untyped_storage()
    fresh.copy_(storage)
    arena.backend.synchronize(arena.device)
    if _torch.CAN_SWAP_MEMORY:
        _torch.swap_memory(storage, fresh)
        storage, fresh = fresh, storage
    for export in exports:  # An array keeps the old address, so that memory has to outlive it.
        weakref.finalize(export, lambda old: None, storage)
    for view in views:
        with torch.inference_mode(view.is_inference()):
            moved = torch.empty(0, dtype=view.dtype, device=view.device)
            view.data = moved.set_(fresh, view.storage_offset(), view.shape, view.stride())


@functools.cache
def watch_placeholders() -> None:
    """Loaders such as transformers' build a model on the meta device, and then fill it from other
    threads or from a mapped file, neither of which a region's context sees. So the context notes
    the placeholders, and adopts what has taken their places when it ends.
    """

    def note(module: torch.nn.Module, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and tensor.is_meta and (route := routing.innermost()):
            route.placeholders.append((weakref.ref(module), name))

    modules.register_module_parameter_registration_hook(note)
    modules.register_module_buffer_registration_hook(note)


def adopt_loaded(tag: Tag, route: routing.Route) -> None:
    loaded = [getattr(module(), name, None) for module, name in route.placeholders]
    strays = [
        tensor
        for tensor in tensors_in("safe_map", loaded)
        if tensor.device.type == tag.device.type and tags.tag_of(tensor) is None
    ]
    if strays:
        adopt(tag, strays)
