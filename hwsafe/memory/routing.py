"""Where this thread's allocations go. Contexts nest, and only the innermost one is in effect."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from hwsafe.errors import OutOfMemoryError, StateError
from hwsafe.memory.arena import Arena
from hwsafe.sizes import format_bytes

_Made = TypeVar("_Made")


@dataclass(eq=False)
class Route:
    arenas: Sequence[Arena]
    # The parameters and buffers that modules have declared on the meta device.
    placeholders: list[tuple["weakref.ref[torch.nn.Module]", str]] = field(default_factory=list)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.routes: list[Route] = []
        self.in_effect = ExitStack()


_thread = _Thread()


def innermost() -> Route | None:
    return _thread.routes[-1] if _thread.routes else None


def _switch() -> None:
    _thread.in_effect.close()
    if route := innermost():
        for arena in route.arenas:
            _thread.in_effect.enter_context(arena.allocator.route())


@contextmanager
def routed(call: str, arenas: Sequence[Arena]) -> Iterator[Route]:
    outer = innermost()
    if any(arena.backend.is_capturing() for arena in (*arenas, *(outer.arenas if outer else ()))):
        # The graph would write to its temporaries after the region had handed them out again.
        raise StateError(
            f"{call}: not legal in graph capture; pass pool=region.graph_pool() to the capture"
        )
    route = Route(arenas)
    _thread.routes.append(route)
    try:
        _switch()
        yield route
    finally:
        _thread.routes.remove(route)
        _switch()


def allocate(call: str, arena: Arena, size: int, make: Callable[[], _Made]) -> _Made:
    """Calls `make`, which allocates `size` bytes, with its allocation routed to `arena`."""
    for _ in range(2):
        try:
            with routed(call, [arena]):
                return make()
        except RuntimeError as error:
            # The host's allocator can only throw a plain C++ exception.
            if "out of memory" not in str(error):
                raise
        # Inside a pool, torch does not free its cache and try again as it otherwise does.
        with suspend_capture():
            arena.backend.empty_cache()
    free = arena.backend.free_bytes(arena.device)
    raise OutOfMemoryError(
        f"{call}: out of memory: {arena.device} has {format_bytes(free)} free, and a tensor needs "
        f"{format_bytes(size)}",
        size,
        free,
    )


def suspend_capture() -> AbstractContextManager[object]:
    """A context whose allocations are ordinary, even inside `with safe_map(...)`."""
    return routed("suspend_capture", ())
