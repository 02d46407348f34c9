"""One region on one device, and the steps of its sleep and wake."""

import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from hwsafe.backends import Backend
from hwsafe.config import Settings
from hwsafe.config.schema import SCRUB_BYTES
from hwsafe.errors import DriverError
from hwsafe.memory import marks, spans
from hwsafe.memory.backup import Backup
from hwsafe.memory.job import Job
from hwsafe.memory.link import Transfer, link_to
from hwsafe.memory.plan import Piece, Plan
from hwsafe.memory.stores import STORE_BYTES, Store

# So much is mapped before its scrub is queued, which then runs beside the next mapping.
_SCRUB_BATCH_BYTES = 1 << 30


class Arena:
    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.backend, self.device = backend, device
        self.table = backend.native.segments
        self.owner: int = self.table.open()
        try:
            self.allocator = backend.allocator(device, self.owner)
            self.link = link_to(backend, device)  # After torch has started the driver.
        except BaseException:
            self.table.close(self.owner)
            raise
        self.backup: Backup | None = None
        self.kept = spans.as_spans([])  # What the last sleep backed up,
        self.discarded = 0  # and how many live bytes it did not.
        self._held: list[Any] = []
        self._dropping: threading.Thread | None = None

    def segments(self) -> list[Any]:
        return self.table.list(self.owner)  # type: ignore[no-any-return]

    def scrub_new_segments(self, policy: str) -> None:
        self.table.set_fill(self.owner, SCRUB_BYTES[policy])

    def accept(self, accepting: bool) -> None:
        self.table.set_accepting(self.owner, accepting)

    @contextmanager
    def hold(self) -> Iterator[spans.Integers]:
        """Frees unused segments, and keeps the rest for the steps below. Yields the live blocks."""
        live = spans.as_spans(self.allocator.live_blocks(trim=True))
        self.table.hold(self.owner)
        try:
            self._held = self.segments()
            if self.backup is not None:
                self.backup.keep_only({segment.serial for segment in self._held})
            yield live
        finally:
            self._held = []
            self.table.resume(self.owner)

    def reserve(self, kept: spans.Integers, settings: Settings) -> list[Future[Store]]:
        with self._updating(settings) as backup:
            return backup.reserve(self._pieces(self._plan(kept)))

    def save(
        self, live: spans.Integers, kept: spans.Integers, settings: Settings, job: Job
    ) -> None:
        plan = self._plan(kept)
        if pieces := self._pieces(plan):
            with self._updating(settings) as backup:
                backup.save(pieces, job)
        else:
            self.drop_backup(in_background=True)
        self.kept = plan.kept()
        self.discarded = max(spans.total(live) - spans.total(self.kept), 0)

    def map(self) -> None:
        self.table.map([segment.address for segment in self._held])

    def unmap(self) -> None:
        """The contents stay with the driver, so `map` undoes this."""
        self.table.unmap([segment.address for segment in self._held])

    def release(self) -> int:
        """Gives the memory back, and returns how much that was."""
        backed = [segment for segment in self.segments() if segment.backed]
        addresses = [segment.address for segment in backed]
        try:
            self.table.release(addresses)
        except DriverError:  # There is no way back from here, so the rest is worth another try.
            self.table.release(addresses)
        return sum(segment.size for segment in backed)

    def bytes_to_map(self) -> int:
        return sum(segment.size for segment in self._held if not segment.backed)

    def restore(self, policy: str, job: Job, queued: ExitStack) -> None:
        """Queues the copies and the scrub. They are complete once `queued` has been closed."""
        runs, homes = self._plan(self.kept).fills(policy)
        unmapped = {segment.address for segment in self._held}
        scrub = self.link.scrub_queue.fill

        def map_segments(addresses: list[int]) -> None:
            self.table.map([address for address in addresses if address in unmapped])
            unmapped.difference_update(addresses)

        if self.device.type == "cpu":
            self.map()  # In order, so that neighbours merge: Linux limits the count of mappings.
        transfer = queued.enter_context(Transfer(self.link))
        if self.backup is not None:
            self.backup.restore(transfer, map_segments, job)

        # Pages come back whole, so a segment with any is scrubbed only after its copy.
        early = np.array([segment.address in unmapped for segment in self._held], bool)
        late_runs, runs, homes = runs[~early[homes]], runs[early[homes]], homes[early[homes]]
        for batch in _batches(self._held, np.flatnonzero(early).tolist()):
            map_segments([self._held[home].address for home in batch])
            scrub(runs[slice(*np.searchsorted(homes, [batch[0], batch[-1] + 1]))])
            job.advance()
        job.report.bytes_scrubbed += int(runs[:, 1].sum() + late_runs[:, 1].sum())

        def finish(failure: type[BaseException] | None, *_: object) -> None:
            if failure is None and self.backup is not None:
                transfer.settle()
                self.backup.verify()
                scrub(late_runs)

        queued.push(finish)

    def backup_sizes(self) -> Counter[str]:
        return Counter() if (backup := self.backup) is None else backup.sizes()

    def drop_backup(self, *, in_background: bool = False) -> None:
        backup, self.backup = self.backup, None
        if backup is not None and in_background:
            self._dropping = threading.Thread(target=backup.drop, name="hwsafe-unpin")
            self._dropping.start()
        elif backup is not None:
            backup.drop()
        elif self._dropping is not None and not in_background:
            self._dropping.join()  # Its memory counts against the budget until then.

    def close(self) -> None:
        self.drop_backup()
        self.table.close(self.owner)
        self.allocator.close()

    def _plan(self, kept: spans.Integers) -> Plan:
        return Plan(self._held, kept, marks.marked(self.device))

    def _pieces(self, plan: Plan) -> list[Piece]:
        return plan.pieces(self.backend.native.PAGE_BYTES, STORE_BYTES)

    @contextmanager
    def _updating(self, settings: Settings) -> Iterator[Backup]:
        if self.backup is None or not self.backup.suits(settings):
            self.drop_backup()
            self.backup = Backup(self.link, settings)
        try:
            yield self.backup
        except BaseException:
            self.drop_backup()  # The device still has everything.
            raise


def _batches(segments: list[Any], chosen: list[int]) -> Iterator[list[int]]:
    batch: list[int] = []
    size = 0
    for index in chosen:
        batch.append(index)
        size += segments[index].size
        if size >= _SCRUB_BATCH_BYTES or index == chosen[-1]:
            yield batch
            batch, size = [], 0
