"""Which queued work is certain to come before which, by vector clocks. It knows no device.

Only what the program asked for counts, never how far a device has got. So a race is found whether
or not it fires.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

# Streams are named by their handles. The host runs nothing later, so it only ever waits.
HOST = -1

# For each stream, how much of its work is known to have finished.
_Clock = dict[int, int]


class Moment(NamedTuple):
    stream: int
    tick: int


def stream_name(stream: int) -> str:
    return {HOST: "the host", 0: "the default stream"}.get(stream, f"stream {stream:#x}")


class Ordering:
    def __init__(self) -> None:
        self._clocks: defaultdict[int, _Clock] = defaultdict(dict)
        self._events: dict[Hashable, _Clock] = {}
        self.after_host_wait: Callable[[], None] = lambda: None

    def enqueue(self, stream: int) -> Moment:
        clock = self._clocks[stream]
        tick = clock[stream] = clock.get(stream, 0) + 1
        return Moment(stream, tick)

    def precedes(self, moment: Moment, stream: int) -> bool:
        """Whether `moment` is over before anything that `stream` is given from now on."""
        source, tick = moment
        # What the host has waited for precedes all that it queues afterwards.
        return (
            self._clocks[stream].get(source, 0) >= tick or self._clocks[HOST].get(source, 0) >= tick
        )

    def record(self, event: Hashable, stream: int) -> None:
        self._events[event] = self._clocks[stream].copy()

    def wait(self, event: Hashable, stream: int = HOST) -> None:
        self._join(stream, self._events.get(event, {}))

    def synchronize(self, stream: int) -> None:
        self._join(HOST, self._clocks[stream])

    def synchronize_all(self) -> None:
        clocks = self._clocks.copy()
        self._join(HOST, {stream: clock.get(stream, 0) for stream, clock in clocks.items()})

    def _join(self, stream: int, other: _Clock) -> None:
        clock = self._clocks[stream]
        # Copied, since another thread may be queuing work.
        for source, tick in other.copy().items():
            if tick > clock.get(source, 0):
                clock[source] = tick
        if stream == HOST:
            self._forget_finished_events()
            self.after_host_wait()

    def _forget_finished_events(self) -> None:
        """Waiting for one of them could add nothing."""
        finished = self._clocks[HOST]
        for event, clock in self._events.copy().items():
            if all(tick <= finished.get(source, 0) for source, tick in clock.items()):
                self._events.pop(event, None)
