"""The fate of every byte of a region's segments: kept, or scrubbed and with what."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from hwsafe.config.schema import SCRUB_BYTES
from hwsafe.fills import byte_pattern
from hwsafe.memory import spans
from hwsafe.memory.marks import KEEP, SCRUB, Fate
from hwsafe.memory.spans import Integers


class Piece(NamedTuple):
    """Whole pages of one segment that are backed up together."""

    serial: int
    segment: int  # Its address.
    start: int
    end: int


class Plan:
    """Lays `kept`, and then each mark in turn, over segments that are sorted by address."""

    def __init__(
        self, segments: Sequence[Any], kept: Integers, marks: Sequence[tuple[Integers, Fate]]
    ) -> None:
        self._segments = segments
        self._bounds = spans.as_spans([(one.address, one.address + one.size) for one in segments])
        layers = [(self._bounds, SCRUB), (kept, KEEP), *marks]
        numbers = {fate: number for number, fate in enumerate(dict.fromkeys(f for _, f in layers))}
        self._fates = list(numbers)

        # Cut at every edge, so that each layer covers a cell wholly or not at all.
        rows = np.concatenate([own for own, _ in layers])
        row_layers = np.repeat(np.arange(len(layers)), [len(own) for own, _ in layers])
        edges = np.unique(rows)
        firsts, ends = np.searchsorted(edges, rows.T)
        cells, cell_rows = spans.expand(firsts, ends - firsts)
        top = np.zeros(len(edges), np.int64)
        np.maximum.at(top, cells, row_layers[cell_rows])

        inside = cell_rows < len(segments)
        cells, homes = cells[inside], cell_rows[inside]
        fates = np.array([numbers[fate] for _, fate in layers])[top[cells]]
        cut = np.stack([edges[cells], edges[cells + 1]], axis=1)
        self._spans, firsts = spans.merge(cut, homes * len(numbers) + fates)
        self._span_fates, self._homes = fates[firsts], homes[firsts]
        self._kept = self._span_fates == numbers[KEEP]

    def kept(self) -> Integers:
        return np.compress(self._kept, self._spans, axis=0)

    def pieces(self, page: int, longest: int) -> list[Piece]:
        """The pages that hold a kept byte, counted from the start of each segment."""
        homes = self._homes[self._kept]
        bases, limits = self._bounds[homes].T
        offsets = self.kept() - bases[:, None]
        ends = np.minimum(bases - offsets[:, 1] // -page * page, limits)
        paged, firsts = spans.merge(
            np.stack([bases + offsets[:, 0] // page * page, ends], 1), homes
        )
        return [
            Piece(segment.serial, segment.address, cut, min(cut + longest, end))
            for (start, end), home in zip(paged.tolist(), homes[firsts].tolist(), strict=True)
            for segment in [self._segments[home]]
            for cut in range(start, end, longest)
        ]

    def fills(self, policy: str) -> tuple[npt.NDArray[np.uint64], Integers]:
        """Rows of address, length and pattern, in order, and the index of each one's segment."""
        patterns = np.zeros((len(self._fates), 2), np.uint64)
        written = np.zeros(len(self._fates), bool)
        for number, fate in enumerate(self._fates):
            byte = SCRUB_BYTES[fate.policy or policy]
            pattern = fate.pattern or (None if byte is None else byte_pattern(byte))
            if pattern is not None and not fate.keep:
                patterns[number], written[number] = pattern, True
        chosen = written[self._span_fates]
        starts, ends = self._spans[chosen].astype(np.uint64).T
        runs = np.column_stack([starts, ends - starts, patterns[self._span_fates[chosen]]])
        return runs, self._homes[chosen]
