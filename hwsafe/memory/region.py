"""`safe_map`, and the Region that it returns."""

import inspect
import itertools
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from hwsafe import backends, config
from hwsafe.containers import tensors_in
from hwsafe.errors import ArgumentError, ArgumentTypeError, StateError, choose
from hwsafe.memory import adoption, gate, routing, spans, tags
from hwsafe.memory.arena import Arena
from hwsafe.memory.reading import read_asleep
from hwsafe.memory.reports import RegionStats
from hwsafe.memory.tags import Tag
from hwsafe.memory.transitions import refuse_capture

_Device = torch.device | str | int
_callback_numbers = itertools.count()


class _Entries(threading.local):
    def __init__(self) -> None:
        self.open: list[ExitStack] = []


class Region:
    """Memory that sleeps and wakes together. `safe_map` makes it.

    As a context it captures this thread's allocations on its devices, and holds off `sleep`.
    No method is legal in graph capture except `graph_pool`, `in_use` and `assert_awake`.
    """

    def __init__(self, tag: Tag) -> None:
        self._tag = tag
        self._entries = _Entries()

    def __repr__(self) -> str:
        state = "closed" if self._tag.closed else "asleep" if self.asleep else "awake"
        return f"<Region {self.tag!r}, {self.on_sleep}, {state}>"

    @property
    def tag(self) -> str:
        return self._tag.name

    @property
    def on_sleep(self) -> str:
        return self._tag.on_sleep

    @property
    def asleep(self) -> bool:
        return self._tag.asleep

    def __enter__(self) -> "Region":
        entry = ExitStack()
        entry.enter_context(self._capturing())
        self._entries.open.append(entry)
        return self

    def __exit__(self, *failure: Any) -> None:
        self._entries.open.pop().__exit__(*failure)

    def empty(
        self,
        shape: int | Sequence[int],
        *,
        dtype: torch.dtype | None = None,
        device: _Device | None = None,
    ) -> Tensor:
        """A new tensor in the region. Blocks while memory that is new to the region is scrubbed."""
        try:
            like = torch.empty(shape, dtype=dtype, device="meta")
        except (TypeError, RuntimeError) as error:
            kind = ArgumentTypeError if isinstance(error, TypeError) else ArgumentError
            raise kind(f"empty: no tensor has shape {shape!r} and dtype {dtype!r}") from error
        with self._awake("empty"):
            arena = self._arena("empty", device)
            size = math.prod(like.shape) * like.element_size()
            return routing.allocate(
                "empty", arena, size, lambda: torch.empty_like(like, device=arena.device)
            )

    def graph_pool(self, device: _Device | None = None) -> tuple[int, int]:
        """The `pool` to capture graphs into, so that their memory sleeps with the region."""
        with self._awake("graph_pool"), tags.lock:
            return self._arena("graph_pool", device).allocator.graph_pool()

    def adopt(self, tensors: object) -> None:
        """Moves a tensor, a module or a container of tensors in. Ties and views survive.

        Their addresses change, so capture graphs afterwards. Waits for the device, and needs room
        for one tensor more. After an error every tensor is whole, moved or not.
        """
        found = tensors_in("adopt", tensors)
        with self._awake("adopt"):
            adoption.adopt(self._tag, found)

    def assert_awake(self) -> None:
        """Raises `AsleepError`, naming the tag, if the region is asleep."""
        self._tag.require_awake("assert_awake")

    @contextmanager
    def in_use(self) -> Iterator["Region"]:
        """Makes other threads' `sleep` wait. Raises `AsleepError` if the region is asleep."""
        with self._awake("in_use"):
            yield self

    def read(self, tensor: Tensor) -> Tensor:
        """A CPU copy of one of the region's tensors, also while it is asleep. Blocks."""
        home = region_of(tensor)
        with gate.using(self._tag), routing.routed("read", ()):
            self._tag.require_open("read")
            refuse_capture("read", [self._tag])
            if not tensor.numel():
                return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if home is not self:
                raise ArgumentError(f"read: the tensor is not in region {self.tag!r}")
            if self.asleep:
                return read_asleep(self._tag, tensor)
            return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)

    def stats(self) -> RegionStats:
        with gate.using(self._tag):
            arenas = self._tag.arenas.values()
            segments = [segment for arena in arenas for segment in arena.segments()]
            backups = sum((arena.backup_sizes() for arena in arenas), Counter[str]())
            return RegionStats(
                asleep=self.asleep,
                size=sum(segment.size for segment in segments),
                mapped=sum(segment.size for segment in segments if segment.backed),
                live=sum(spans.total(spans.as_spans(a.allocator.live_blocks())) for a in arenas),
                discarded=sum(arena.discarded for arena in arenas),
                **{kind: backups[kind] for kind in ("pinned", "pageable", "file")},
            )

    def trim(self) -> None:
        """Gives back now the memory and backup of freed tensors, as `sleep` and `wake` do."""
        with self._changing("trim"):
            for arena in self._tag.arenas.values():
                with arena.hold():
                    pass

    def reserve_backup(self) -> Future[None]:
        """Pins room for the backup on other threads, so that the first sleep only copies.

        Call it once the contents are loaded: it waits for the device and measures how they pack.
        The result is done when the room is there; `sleep` does not need it to be.
        """
        settings = config.settings(self.tag)
        stores = []
        with self._changing("reserve_backup"):
            self._tag.require_awake("reserve_backup")
            for arena in self._tag.arenas.values():
                arena.backend.synchronize(arena.device)
                with arena.hold() as live:
                    stores += arena.reserve(
                        live if self.on_sleep == "offload" else live[:0], settings
                    )
        return _all_of(stores)

    def before_sleep(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Calls `callback` before each sleep, which fails if it raises. Returns what removes it."""
        return _register(self._tag.before_sleep, callback)

    def after_wake(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Calls `callback` after each wake, and after a sleep that was rolled back."""
        return _register(self._tag.after_wake, callback)

    def close(self, *, force: bool = False) -> None:
        """Frees the tag, the backup and unused memory. Tensors that are left stay valid.

        Those of a sleeping region would be lost, so that raises `StateError` unless `force` is
        given; they may then only be freed.
        """
        tag = self._tag
        if tag.closed:
            return
        with self._changing("close"):
            if tag.asleep and not force and self.stats().live:
                raise StateError(
                    f"close: region {self.tag!r} is asleep and still has tensors; wake it, free "
                    f"them, or pass force=True to lose them"
                )
            with tags.lock:
                del tags.open_tags[self.tag]
                arenas, tag.arenas, tag.closed = tag.arenas, {}, True
            for arena in arenas.values():
                arena.close()

    @contextmanager
    def _awake(self, call: str) -> Iterator[None]:
        with gate.using(self._tag):
            self._tag.require_awake(call)
            yield

    @contextmanager
    def _changing(self, call: str) -> Iterator[None]:
        refuse_capture(call, [self._tag])
        with gate.changing(call, [self._tag]), routing.routed(call, ()):
            self._tag.require_open(call)
            yield

    def _arena(self, call: str, device: _Device | None) -> Arena:
        tag, policy = self._tag, self._tag.scrub_policy()
        place = tag.backend.resolve(
            tag.device if device is None else _device_for(call, device, tag)
        )
        if place not in tag.arenas:
            refuse_capture(call, [tag])
            with routing.routed(call, ()):
                tag.arena(place)
        for arena in tag.arenas.values():
            arena.scrub_new_segments(policy)
        return tag.arenas[place]

    @contextmanager
    def _capturing(self) -> Iterator[None]:
        adoption.watch_placeholders()
        with self._awake("safe_map"):
            self._arena("safe_map", None)
            refuse_capture("safe_map", [self._tag])
            with routing.routed("safe_map", ()):
                for device in self._tag.arenas:
                    self._tag.backend.allocate_library_workspaces(device)
            with routing.routed("safe_map", list(self._tag.arenas.values())) as route:
                yield
            adoption.adopt_loaded(self._tag, route)


def _register(
    callbacks: dict[int, Callable[[], object]], callback: Callable[[], object]
) -> Callable[[], None]:
    if not callable(callback):
        raise ArgumentTypeError(f"a callback must be callable, not {type(callback).__name__}")
    if inspect.iscoroutinefunction(callback):
        raise ArgumentTypeError("a callback must not be async, since nothing would await it")
    number = next(_callback_numbers)
    callbacks[number] = callback

    def remove() -> None:
        callbacks.pop(number, None)

    return remove


def _all_of(futures: Sequence[Future[Any]]) -> Future[None]:
    combined: Future[None] = Future()
    combined.set_running_or_notify_cancel()
    finished, count = itertools.count(1), len(futures)
    failures: list[BaseException] = []

    def note(future: Future[Any]) -> None:
        if not future.cancelled() and (failure := future.exception()):
            failures.append(failure)
        if next(finished) == count:
            combined.set_exception(failures[0]) if failures else combined.set_result(None)

    for future in futures:
        future.add_done_callback(note)
    if not futures:
        combined.set_result(None)
    return combined


def _device_for(call: str, device: _Device, tag: Tag | None) -> torch.device:
    try:
        kind = (
            (tag.backend if tag else backends.backend()).device_type
            if isinstance(device, int)
            else None
        )
        place = torch.device(kind, device) if kind else torch.device(device)  # type: ignore[arg-type, unused-ignore]
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"{call}: {device!r} is not a device: {error}") from None
    if tag is not None and place.type != tag.device.type:
        raise ArgumentError(
            f"{call}: region {tag.name!r} is on {tag.device.type}, not {place}; use another tag"
        )
    backends.backend_of(call, place).resolve(place)
    return place


def safe_map(tag: str, *, on_sleep: str | None = None, device: _Device | None = None) -> Region:
    """The Region of `tag`, which is made on the first call and is the same on every later one.

    `on_sleep` is "offload", the default, or "discard". `device` defaults to the backend's current
    one; naming another of the same type adds it to the region.

    This call touches no device. Allocating in the region blocks while new memory is mapped and
    scrubbed, on a stream of hwsafe's own. An error changes nothing.
    """
    if not isinstance(tag, str) or not tag:
        kind = ArgumentError if isinstance(tag, str) else ArgumentTypeError
        raise kind(f"safe_map: the tag is {tag!r} but must be a str that is not empty")
    if on_sleep is not None:
        on_sleep = choose("safe_map", "on_sleep", on_sleep, tags.ON_SLEEP)
    config.settings(tag)  # A bad setting should not wait for the first sleep.
    with tags.lock:
        state = tags.open_tags.get(tag)
        place = None if device is None else _device_for("safe_map", device, state)
        if state is None:
            place = place or torch.device(backends.backend().device_type)
            backend = backends.backend_of("safe_map", place)
            state = tags.open_tags[tag] = Tag(tag, on_sleep or "offload", backend, place)
            state.region = Region(state)
        elif on_sleep not in (None, state.on_sleep):
            raise ArgumentError(
                f"safe_map: region {tag!r} has on_sleep={state.on_sleep!r}, not {on_sleep!r}; use "
                f"another tag, or pass on_sleep to sleep"
            )
        state.device = place or state.device
        return state.region  # type: ignore[no-any-return]


def regions() -> list[Region]:
    """The open regions, oldest first."""
    return [tag.region for tag in list(tags.open_tags.values())]


def region_of(tensor: Tensor) -> Region | None:
    """The region whose memory `tensor` lies in, if any."""
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(f"region_of: expected a tensor, not {type(tensor).__name__}")
    homes = {tags.tag_of(part) for part in tensors_in("region_of", tensor)}
    return tag.region if len(homes) == 1 and (tag := homes.pop()) else None
