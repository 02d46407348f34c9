"""`sleep` and `wake`. Each does all that can fail or be undone first, and commits last."""

import logging
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from hwsafe import config
from hwsafe.errors import (
    ArgumentError,
    ArgumentTypeError,
    DriverError,
    OutOfMemoryError,
    StateError,
    choose,
)
from hwsafe.memory import gate, routing, spans, tags
from hwsafe.memory.arena import Arena
from hwsafe.memory.consensus import all_or_nothing
from hwsafe.memory.job import Job
from hwsafe.memory.reports import Report
from hwsafe.memory.tags import Tag
from hwsafe.sizes import format_bytes

_logger = logging.getLogger("hwsafe")
_RETRY_SECONDS = 0.05


def sleep(
    *regions: object,
    on_sleep: str | Mapping[str, str] | None = None,
    discard: Collection[int] = (),
    group: Any = None,
    timeout: float | None = None,
) -> Report:
    """Gives the memory of these tags or Regions, or of all, back to the driver.

    For this call alone, `on_sleep` overrides the regions' own, for all or by tag, and the storages
    whose addresses are in `discard` are not backed up, except for what `preserve` has named. Other
    addresses are passed over. With a torch.distributed `group`, every rank sleeps or none does. A
    region that is already asleep is left as it is.

    Blocks: first for threads that are using a region, up to `timeout` seconds, then for all work
    on the device, then for the backup, which runs on streams of hwsafe's own. Not legal in graph
    capture. After an error the regions are awake and their data is in place.
    """
    started, report = time.perf_counter(), Report("sleep")
    with ExitStack() as held:
        with all_or_nothing("sleep", group) as undo:
            chosen = _select("sleep", regions, timeout)
            overrides, discarded = _overrides(on_sleep, chosen), _addresses(discard)
            settings = {tag: config.settings(tag.name) for tag in chosen}
            job = _begin(report, chosen, timeout, held)
            awake = [tag for tag in chosen if not tag.asleep and not tag.closed]
            for tag in awake:
                undo.callback(_call_after_wake, [tag])
                for callback in list(tag.before_sleep.values()):
                    callback()

            for backend, device in {(a.backend, a.device) for a in _arenas(awake)}:
                backend.synchronize(device)
            for tag in chosen:
                for arena in tag.arenas.values():
                    live = held.enter_context(arena.hold())
                    if not tag.asleep:
                        offload = overrides.get(tag, tag.on_sleep) == "offload"
                        kept = spans.without_starts(live, discarded) if offload else live[:0]
                        arena.save(live, kept, settings[tag], job)
            for tag in awake:
                undo.callback(_map_again, tag)
                _set_asleep(tag, True)
                for arena in tag.arenas.values():
                    arena.unmap()
            job.advance()
        try:
            report.bytes_freed = sum(arena.release() for arena in _arenas(chosen))
        except DriverError as error:
            raise DriverError(
                f"sleep: the regions are asleep and their backups are whole, but the driver has "
                f"kept memory ({error}); call sleep again, or wake"
            ) from error
    return _finish(report, awake, started)


def wake(*regions: object, group: Any = None, timeout: float | None = None) -> Report:
    """Maps these tags or Regions, or all, at their old addresses, and restores or scrubs each byte.

    If there is no room, this tries again for `timeout` seconds and then raises `OutOfMemoryError`.
    With a torch.distributed `group`, every rank wakes or none does. A region that is already awake
    is left as it is.

    Works on streams of hwsafe's own and blocks until they finish, so any stream may use the memory
    afterwards. Not legal in graph capture. After an error the regions are asleep and their backups
    are whole, unless it came from an `after_wake` callback.
    """
    started, report = time.perf_counter(), Report("wake")
    with ExitStack() as held:
        with ExitStack() as segments_held, all_or_nothing("wake", group) as undo:
            chosen = [tag for tag in _select("wake", regions, timeout) if tag.asleep]
            job = _begin(report, chosen, None, held)
            asleep = [tag for tag in chosen if tag.asleep and not tag.closed]
            keeps = {tag: config.settings(tag.name).keep_backup for tag in asleep}
            policies = {a: tag.scrub_policy() for tag in asleep for a in tag.arenas.values()}
            for arena in policies:
                segments_held.enter_context(arena.hold())
            undo.callback(_release, list(policies))
            _restore_when_there_is_room(policies, job, started + (timeout or 0))
        for tag in asleep:
            _set_asleep(tag, False)
            for arena in tag.arenas.values():
                arena.scrub_new_segments(policies[arena])
                if not keeps[tag]:
                    arena.drop_backup(in_background=True)
        _call_after_wake(asleep)
    return _finish(report, asleep, started)


def refuse_capture(call: str, chosen: Sequence[Tag]) -> None:
    if any(tag.backend.is_capturing() for tag in chosen):
        raise StateError(f"{call}: not legal in graph capture; end the capture first")


def _select(call: str, regions: Sequence[object], timeout: object) -> list[Tag]:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise ArgumentError(f"{call}: timeout is {timeout!r} but must be 0 or more seconds")
    chosen = tags.select(call, regions) if regions else list(tags.open_tags.values())
    refuse_capture(call, chosen)
    return chosen


def _overrides(on_sleep: object, chosen: Sequence[Tag]) -> dict[Tag, str]:
    if isinstance(on_sleep, Mapping):
        return {
            tags.select("sleep", [name])[0]: choose("sleep", "on_sleep", value, tags.ON_SLEEP)
            for name, value in on_sleep.items()
        }
    if on_sleep is None:
        return {}
    return dict.fromkeys(chosen, choose("sleep", "on_sleep", on_sleep, tags.ON_SLEEP))


def _addresses(discard: object) -> list[int]:
    if isinstance(discard, Collection) and all(type(address) is int for address in discard):
        return list(discard)
    raise ArgumentTypeError(
        "sleep: discard must be a collection of ints, each a tensor.untyped_storage().data_ptr()"
    )


def _begin(report: Report, chosen: Sequence[Tag], timeout: float | None, held: ExitStack) -> Job:
    job = held.enter_context(Job(report, config.settings().progress))
    held.enter_context(gate.changing(report.call, chosen, timeout, job.advance))
    held.enter_context(routing.routed(report.call, ()))
    return job


def _finish(report: Report, changed: Sequence[Tag], started: float) -> Report:
    report.tags = tuple(tag.name for tag in changed)
    report.seconds = time.perf_counter() - started
    _logger.info("%s", report)
    return report


def _arenas(chosen: Sequence[Tag]) -> list[Arena]:
    return [arena for tag in chosen for arena in tag.arenas.values()]


def _set_asleep(tag: Tag, asleep: bool) -> None:
    tag.asleep = asleep
    for arena in tag.arenas.values():
        arena.accept(not asleep)


def _map_again(tag: Tag) -> None:
    """If this fails too the region stays asleep, from where `wake` can restore it."""
    for arena in tag.arenas.values():
        arena.map()
    _set_asleep(tag, False)


def _release(arenas: Sequence[Arena]) -> None:
    for arena in arenas:
        arena.release()


def _call_after_wake(chosen: Sequence[Tag]) -> None:
    callbacks = [one for tag in chosen if not tag.asleep for one in tag.after_wake.values()]
    with ExitStack() as pending:  # Calls them all, even if one raises.
        for callback in reversed(callbacks):
            pending.callback(callback)


def _restore_when_there_is_room(policies: dict[Arena, str], job: Job, deadline: float) -> None:
    needed: Counter[tuple[Any, Any]] = Counter()
    for arena in policies:
        needed[arena.backend, arena.device] += arena.bytes_to_map()
    cache_emptied = False
    while refusal := _try_restore(needed, policies, job):
        if not cache_emptied:
            for backend, _ in needed:
                backend.empty_cache()
            cache_emptied = True
        elif time.perf_counter() < deadline:
            time.sleep(_RETRY_SECONDS)
            job.advance()
        else:
            rooms = [
                (size, backend.free_bytes(device), device)
                for (backend, device), size in needed.items()
            ]
            size, free, device = max(rooms, key=lambda room: room[0] - room[1])
            raise OutOfMemoryError(
                f"wake: out of memory ({refusal}): {device} has {format_bytes(free)} free, and the "
                f"regions need {format_bytes(size)}. They are still asleep; free memory and wake "
                f"again",
                size,
                free,
            )
    job.report.bytes_mapped = needed.total()


def _try_restore(
    needed: Counter[tuple[Any, Any]], policies: dict[Arena, str], job: Job
) -> str | None:
    """Returns why there is no room, if there is none."""
    # The host would not refuse the mapping, but kill the process when its pages were touched.
    if any(size > backend.free_bytes(device) for (backend, device), size in needed.items()):
        return "too little is free"
    report = job.report
    report.bytes_copied = report.bytes_transferred = report.bytes_scrubbed = 0
    try:
        with ExitStack() as queued:
            # Copies first: everything else is mapped and scrubbed while they cross the bus.
            for arena in sorted(policies, key=lambda one: not len(one.kept)):
                arena.restore(policies[arena], job, queued)
    except OutOfMemoryError as error:
        _release(list(policies))
        return str(error) or "the driver refused"
    job.advance()
    return None
