"""Memory that is freed for reuse on one stream while another may still use it.

Torch's allocator hands a freed block straight back to the stream that allocated it. Whether it
picks that very block is luck, so every later allocation there counts as a reuse.
"""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from hwsafe.sanitizer.findings import Emit, Finding
from hwsafe.sanitizer.ordering import Moment, Ordering, stream_name
from hwsafe.sanitizer.sites import Site


@dataclass(slots=True)
class Life:
    home: int
    allocated: Site
    serial: int
    uses: dict[int, tuple[Moment, Site]] = field(default_factory=dict)  # On other streams.
    kept_for: tuple[int, ...] = ()


class _Hazard(NamedTuple):
    home: int
    user: int
    allocated: Site
    used: Site


class _Free(NamedTuple):
    last_use: Moment
    site: Site
    serial: int


class Lifetimes:
    def __init__(self, ordering: Ordering, emit: Emit) -> None:
        self._ordering, self._emit = ordering, emit
        self._serials = itertools.count()
        # A wait may still come between the free and the reuse. Keyed by lines, these stay few.
        self._open: dict[_Hazard, _Free] = {}
        self._closed_by_a_wait: set[_Hazard] = set()

    def allocate(self, stream: int, site: Site) -> Life:
        return Life(stream, site, next(self._serials))

    def use(self, life: Life, stream: int, site: Site, writes: bool) -> None:
        if stream != life.home:
            life.uses[stream] = (self._ordering.enqueue(stream), site)
        if writes and self._open:
            for hazard, free in self._open.copy().items():
                if hazard.home == life.home and free.serial < life.serial:
                    self._reuse(hazard, free, stream, site)

    def keep(self, life: Life, stream: int) -> None:
        if stream not in life.kept_for:
            life.kept_for += (stream,)

    def free(self, life: Life, site: Site) -> None:
        precedes = self._ordering.precedes
        for user, (moment, used) in life.uses.items():
            # A keepalive also covers whatever its stream has waited for.
            if not any(precedes(moment, stream) for stream in (life.home, *life.kept_for)):
                hazard = _Hazard(life.home, user, life.allocated, used)
                self._open[hazard] = _Free(moment, site, next(self._serials))

    def finish(self) -> None:
        """Reports what is still unordered, but not a loop's last turn, whose wait was to come."""
        hazards, self._open = self._open, {}
        for hazard, free in hazards.items():
            ordered = self._ordering.precedes(free.last_use, hazard.home)
            if not ordered and hazard not in self._closed_by_a_wait:
                self._report(hazard, free, {}, {})

    def _reuse(self, hazard: _Hazard, free: _Free, stream: int, site: Site) -> None:
        ordered = self._ordering.precedes(free.last_use, stream)
        if ordered and not self._ordering.precedes(free.last_use, hazard.home):
            return  # This writer is safe, but the next need not be.
        self._open.pop(hazard, None)
        if ordered:
            self._closed_by_a_wait.add(hazard)
        else:
            self._report(hazard, free, {"reused": site}, {"reused": stream_name(stream)})

    def _report(
        self, hazard: _Hazard, free: _Free, sites: dict[str, Site], streams: dict[str, str]
    ) -> None:
        home, user = stream_name(hazard.home), stream_name(hazard.user)
        self._emit(
            Finding(
                "freed-in-use",
                f"memory was freed for reuse on {home} while {user} may still use it",
                "call hwsafe.stream_keepalive(tensor) on the stream that uses it, before the last "
                "reference is dropped",
                {"allocated": hazard.allocated, "used": hazard.used, "freed": free.site, **sites},
                {"allocated": home, "used": user, **streams},
            )
        )
