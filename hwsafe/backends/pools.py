"""Routing allocations through torch's MemPool, and getting unused segments back from it.

A pool in use never frees a segment, and only one thread can be inside it. So each thread borrows a
pool, and a pool that may hold unused segments is retired: it is not entered again, and torch frees
its segments as their tensors die.
"""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from hwsafe import _torch
from hwsafe.backends.base import Span
from hwsafe.errors import BackendError

if TYPE_CHECKING:
    from hwsafe.backends.accelerator import AcceleratorBackend

# Retiring strands the rest of a part-used segment, up to 22 MiB, so small pools are kept.
_RETIRE_AFTER_BYTES = 256 << 20


@contextmanager
def _collector_paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@dataclass
class _Pool:
    handle: Any
    grown: int = 0


class PoolAllocator:
    def __init__(self, backend: "AcceleratorBackend", device: torch.device, owner: int) -> None:
        self._backend = backend
        self._device = device
        self._owner = owner
        self._idle: list[_Pool] = []
        self._graphs: _Pool | None = None
        # Every pool that may have segments, and whether it is retired.
        self._retired: dict[tuple[int, int], bool] = {}

    @contextmanager
    def route(self) -> Iterator[None]:
        backend, module = self._backend, self._backend.torch_module
        pool = self._borrow()
        before = backend.native.segments.bytes_allocated(self._owner)
        try:
            with module.use_mem_pool(pool.handle, self._device):
                yield
        finally:
            pool.grown += backend.native.segments.bytes_allocated(self._owner) - before
            if pool.grown < _RETIRE_AFTER_BYTES:
                self._idle.append(pool)
            else:
                self._retire(pool)
                backend.empty_cache()

    def graph_pool(self) -> tuple[int, int]:
        self._graphs = self._graphs or self._make_pool()
        return self._graphs.handle.id  # type: ignore[no-any-return]

    # A snapshot has a dict for each block. They form no cycles, but so many of them would set off a
    # collection of the whole heap, which takes longer than the rest of a sleep.
    @_collector_paused()
    def live_blocks(self, *, trim: bool = False) -> list[Span]:
        blocks: list[Span] = []
        any_unused = False
        for pool_id, retired in list(self._retired.items()):
            segments = _torch.pool_segments(self._device.type, pool_id)
            if retired and not segments:
                self._retired.pop(pool_id, None)
            # A graph still writes to the blocks that were freed while it was captured.
            for_graphs = self._graphs is not None and pool_id == self._graphs.handle.id
            for segment in segments:
                any_unused |= not segment["allocated_size"] and not for_graphs
                blocks += _allocated_blocks(segment)
        if trim and any_unused:
            self._retire_idle()
            self._backend.empty_cache()
        return blocks

    def close(self) -> None:
        self._retire_idle()
        if self._graphs is not None:
            self._retire(self._graphs)
        self._backend.empty_cache()

    def _borrow(self) -> _Pool:
        try:
            return self._idle.pop()
        except IndexError:
            # Inside a pool, torch no longer frees its cache to make room.
            self._backend.empty_cache()
            return self._make_pool()

    def _make_pool(self) -> _Pool:
        hooks = self._backend.native.allocator_hooks(self._owner)
        with self._backend.torch_module.device(self._device):
            pool = _Pool(_torch.make_pool(self._device.type, *hooks))
        self._retired[pool.handle.id] = False
        return pool

    def _retire(self, pool: _Pool) -> None:
        _torch.retire_pool(self._device, pool.handle)
        self._retired[pool.handle.id] = True

    def _retire_idle(self) -> None:
        while self._idle:
            self._retire(self._borrow())


def _allocated_blocks(segment: dict[str, Any]) -> Iterator[Span]:
    address = segment["address"]
    for block in segment["blocks"]:
        if block["state"] == "active_allocated":
            yield address, address + block["requested_size"]
        address += block["size"]


@functools.cache
def verify_pools(backend: "AcceleratorBackend", device: torch.device) -> None:
    """Tries one allocation, because some allocator settings skip a pool's hooks without a word."""
    backend.torch_module.init()
    segments = backend.native.segments
    owner = segments.open()
    allocator = PoolAllocator(backend, device, owner)
    try:
        with allocator.route():
            reached = segments.find(torch.empty(1, device=device).data_ptr()) is not None
        problem = None if reached else "torch bypassed the pool"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        problem = str(error)
    finally:
        allocator.close()
        segments.close(owner)
    if problem:
        raise BackendError(
            f"safe_map: allocations on {device} cannot be captured ({problem}); "
            f"{backend.pool_remedy}"
        )
