"""Many threads may use a region, or one may change its state."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hwsafe.errors import BusyError, StateError
from hwsafe.memory import tags
from hwsafe.memory.tags import Tag

_POLL_SECONDS = 0.05
_YIELD_SECONDS = 2
_changed = threading.Condition()


@contextmanager
def using(tag: Tag) -> Iterator[None]:
    """Waits for a sleep or wake that is under way, and holds off the next."""
    me = threading.get_ident()

    with _changed:
        # A waiting sleep goes first, though not for long: it may be waiting for this very thread,
        # or for one that waits for this one.
        if tag.waiters and not any(me in one.users for one in list(tags.open_tags.values())):
            _changed.wait_for(lambda: not tag.waiters or tag.changer == me, _YIELD_SECONDS)
        _changed.wait_for(lambda: tag.changer in (None, me))
        tag.users[me] += 1
    try:
        yield
    finally:
        with _changed:
            tag.users -= Counter([me])
            _changed.notify_all()


@contextmanager
def changing(
    call: str,
    chosen: Sequence[Tag],
    timeout: float | None = None,
    poll: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Waits until no thread uses any of `chosen`, and keeps the others out. `poll` may raise."""
    me = threading.get_ident()
    with _changed:
        for tag in chosen:
            if me in tag.users or tag.changer == me:
                raise StateError(
                    f"{call}: this thread is inside region {tag.name!r}, its in_use() or one of "
                    f"its callbacks; leave that first"
                )
        for tag in chosen:
            tag.waiters += 1
        try:
            started = time.monotonic()
            while busy := [tag.name for tag in chosen if tag.users or tag.changer is not None]:
                if timeout is not None and time.monotonic() - started >= timeout:
                    raise BusyError(
                        f"{call}: other threads still use {busy} after {timeout} seconds"
                    )
                _changed.wait(_POLL_SECONDS)
                poll()
        finally:
            for tag in chosen:
                tag.waiters -= 1
            _changed.notify_all()
        for tag in chosen:
            tag.changer = me
    try:
        yield
    finally:
        with _changed:
            for tag in chosen:
                tag.changer = None
            _changed.notify_all()


def _forget_other_threads() -> None:
    global _changed
    _changed, tags.lock, me = threading.Condition(), threading.RLock(), threading.get_ident()
    for tag in tags.open_tags.values():
        tag.users, tag.waiters = +Counter({me: tag.users[me]}), 0
        tag.changer = me if tag.changer == me else None


os.register_at_fork(after_in_child=_forget_other_threads)
