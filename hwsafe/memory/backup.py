"""The host's copy of one region on one device, brought up to date by moving only what changed."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from hwsafe.config import Settings
from hwsafe.errors import BackupError, StateError
from hwsafe.memory import spans
from hwsafe.memory.job import Job
from hwsafe.memory.link import Bytes, Lane, Link, Transfer
from hwsafe.memory.pages import Extent, PageTable, group
from hwsafe.memory.plan import Piece
from hwsafe.memory.stores import Store, Stores

# Spare bytes after each packed page, so that new values of the same kind fit where the old were.
_SLACK = 512
_HUGE_PAGE = 2 << 20
_PINNING_THREADS = 8
# In place of a store's address, has a kernel check pages without moving them.
_MOVED = 0


def _store_size(needed: int) -> int:
    step = _HUGE_PAGE if needed > _HUGE_PAGE else 4096
    return -(-needed // step) * step


class Backup:
    """After any failure of `reserve` or `save` the backup must be dropped: it may be part old."""

    def __init__(self, link: Link, settings: Settings) -> None:
        self._link = link
        self._choices = self._choose(settings)
        kind, folder, budget, self._pack, _ = self._choices
        self._stores = Stores(link, kind, folder, budget)
        self._extents: list[Extent] = []
        self._table: PageTable | None = None

    def _choose(self, settings: Settings) -> tuple[str, str | None, int | None, bool, int]:
        backend = self._link.backend
        pack = backend.default_pack if settings.pack is None else settings.pack
        kind = settings.backup or backend.default_backup
        # A forked child must not write to its parent's file.
        return kind, settings.backup_dir, settings.host_budget, pack, os.getpid()

    def suits(self, settings: Settings) -> bool:
        return self._choices == self._choose(settings)

    def reserve(self, pieces: Sequence[Piece]) -> list[Future[Store]]:
        """Finds the pages that have changed, and starts to make room for them on other threads."""
        self._arrange(pieces)
        if self._table is None:
            return []
        with Transfer(self._link) as transfer:
            transfer.lane().queue.survey(*self._table.arguments(), self._pack)
        changed = [self._extents[number] for number in self._table.take_flags()]
        threads = min(_PINNING_THREADS, len(os.sched_getaffinity(0)))
        workers = ThreadPoolExecutor(threads, "hwsafe-pin")
        for extent in changed:
            if size := self._lay_out(self._table, extent):
                # Where there is nothing to overlap, threads would only add their start-up.
                submit = workers.submit if len(changed) > 1 else _run_now
                old, extent.store = [extent.store], None
                extent.store, extent.store_size = submit(self._replace, old, size), size
        workers.shutdown(wait=False)
        return [extent.store for extent in self._extents if extent.store is not None]

    def save(self, pieces: Sequence[Piece], job: Job) -> None:
        self.reserve(pieces)
        if (table := self._table) is None:
            return
        stale = [extent for extent in self._extents if extent.stale]
        job.expect(sum(extent.size for extent in stale))
        copied = 0
        with Transfer(self._link) as transfer:
            for extent in stale:
                copied += self._save_extent(table, extent, transfer.lane(), job)
                extent.stale = False
                job.advance(extent.size)
        if stale:
            self._stores.flush()
        if table.take_flags():
            raise StateError(
                "sleep: the memory was written to while it was being saved; hold region.in_use() "
                "around work that other threads queue"
            )
        job.report.bytes_copied += copied
        job.report.bytes_skipped += sum(extent.size for extent in self._extents) - copied

    def restore(
        self, transfer: Transfer, map_segments: Callable[[list[int]], None], job: Job
    ) -> None:
        """Queues the copies, mapping each segment just before it is needed. `verify` follows."""
        if (table := self._table) is None:
            return
        table.take_flags()  # An attempt that failed may have left some.
        job.expect(sum(extent.size for extent in self._extents))
        for extent in self._extents:
            map_segments([piece.segment for piece in extent.pieces])
            self._restore_rows(table.arguments(extent.rows), extent, transfer.lane())
            job.report.bytes_copied += extent.size
            job.report.bytes_transferred += extent.transferred
            job.advance(extent.size)

    def verify(self) -> None:
        if self._table is not None:
            _require_intact(self._table)

    def read(self, start: int, target: Bytes) -> None:
        """Copies to `target` the backed-up bytes at the addresses from `start` on."""
        if self._table is None:
            return
        end = start + len(target)
        for extent in self._extents:
            if not any(piece.start < end and start < piece.end for piece in extent.pieces):
                continue
            pages = self._table.pages[extent.rows]
            pages = pages[(pages["address"] < end) & (pages["address"] + pages["bytes"] > start)]
            # The device decodes the pages, into host memory in place of their own.
            sizes = pages["bytes"].astype(np.int64)
            places = np.cumsum(sizes) - sizes
            scratch = self._link.buffer(int(sizes.sum()))
            table = PageTable(self._link, len(pages), 1)
            table.pages[:] = pages
            table.pages["address"], table.pages["extent"] = scratch.address + places, 0
            with Transfer(self._link) as transfer:
                self._restore_rows(table.arguments(), extent, transfer.lane())
            _require_intact(table)
            for offset, size, place in np.stack(
                [pages["address"] - start, sizes, places], 1
            ).tolist():
                low, high = max(offset, 0), min(offset + size, len(target))
                target[low:high] = scratch.bytes[place + low - offset : place + high - offset]

    def keep_only(self, serials: Collection[int]) -> None:
        """Forgets the pages of segments that have been freed."""
        if self._table is None:
            return
        for extent in self._extents:
            gone = [piece for piece in extent.pieces if piece.serial not in serials]
            if not gone:
                continue
            addresses = self._table.pages["address"][extent.rows]
            bounds = spans.as_spans(sorted(piece[2:] for piece in gone))
            addresses[np.searchsorted(bounds.ravel(), addresses, "right") % 2 == 1] = 0
            extent.pieces = [piece for piece in extent.pieces if piece.serial in serials]
            extent.size -= spans.total(bounds)
            extent.has_holes = True
        self._extents = [extent for extent in self._extents if extent.pieces]

    def sizes(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for future in [extent.store for extent in self._extents]:
            if (
                future is not None
                and future.done()
                and not future.cancelled()
                and not future.exception()
            ):
                sizes[future.result().kind] += future.result().size
        return sizes

    def drop(self) -> None:
        extents, self._extents, self._table = self._extents, [], None
        for extent in extents:
            if extent.store is not None:
                extent.store.cancel()
            extent.store = None

    def _arrange(self, pieces: Sequence[Piece]) -> None:
        """Keeps the extents whose pieces are all still wanted, and groups the rest anew."""
        wanted = set(pieces)
        kept = [e for e in self._extents if not e.has_holes and wanted.issuperset(e.pieces)]
        wanted.difference_update(piece for extent in kept for piece in extent.pieces)
        if not wanted and self._table is not None and len(kept) == self._table.extents:
            return
        self._extents = [*kept, *group([piece for piece in pieces if piece in wanted])]
        self._table = (
            PageTable.of(self._link, self._extents, self._table) if self._extents else None
        )

    def _lay_out(self, table: PageTable, extent: Extent) -> int:
        """Finds a place for each changed page. Returns the size of any new store it needs."""
        pages = table.pages[extent.rows]
        rooms = np.minimum(pages["stored"] + _SLACK, pages["bytes"])
        needed = int(rooms.sum())
        fits = needed <= extent.store_size <= _store_size(needed + needed // 16)
        if not fits or (pages["stored"] > pages["room"]).any():
            pages["room"], pages["offset"], pages["changed"] = rooms, np.cumsum(rooms) - rooms, True
        extent.stale = True
        extent.used = int(pages["offset"][-1] + pages["stored"][-1])
        extent.transferred = int(pages["stored"].sum())
        return 0 if fits else _store_size(needed)

    def _replace(self, old: list[Future[Store] | None], size: int) -> Store:
        old.clear()  # Unpinning is slow too, and has to come first for the budget's sake.
        return self._stores.make(size)

    def _save_extent(self, table: PageTable, extent: Extent, lane: Lane, job: Job) -> int:
        store = _store_of(extent)
        pages = table.pages[extent.rows]
        changed = pages["changed"].copy()  # The kernel clears them.
        job.report.bytes_transferred += int(pages["stored"][changed].sum())
        copy = self._link.backend.copy_engine
        if copy and store.address and changed.all() and (raw := extent.raw_runs()):
            for address, offset, size in raw:
                copy(lane.queue, store.address + offset, address, size)
            lane.queue.save(*table.arguments(extent.rows), _MOVED)
        elif store.address:
            lane.queue.save(*table.arguments(extent.rows), store.address)
        else:
            bounce = lane.bounce(extent.used)
            lane.queue.save(*table.arguments(extent.rows), bounce.address)
            starts = pages["offset"][changed].astype(np.int64)
            ends = np.minimum(starts + pages["room"][changed], extent.used)
            runs = spans.merge(np.stack([starts, ends], axis=1))[0].tolist()

            def write() -> None:
                for start, end in runs:
                    store.write(start, bounce.bytes[start:end])

            lane.afterwards = write
        return int(pages["bytes"][changed].sum())

    def _restore_rows(self, rows: tuple[int, int, int], extent: Extent, lane: Lane) -> None:
        store = _store_of(extent)
        if not (address := store.address):
            memory, address = lane.bounce(extent.used)
            store.read(memory[: extent.used])
        # Not by the copy engine, whose uploads are slower than a kernel right after a sleep.
        lane.queue.restore(*rows, address)


def _store_of(extent: Extent) -> Store:
    assert extent.store is not None, "every surveyed extent has a store"
    return extent.store.result()


def _run_now(make: Callable[..., Store], *arguments: object) -> Future[Store]:
    future: Future[Store] = Future()
    future.set_result(make(*arguments))
    return future


def _require_intact(table: PageTable) -> None:
    if damaged := table.take_flags():
        raise BackupError(
            f"the bytes restored from {len(damaged)} parts of a backup are not those that were "
            f"saved; try again, and if it persists close the region and load its contents anew"
        )
