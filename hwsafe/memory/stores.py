"""Where backed-up bytes lie: in pinned memory, pageable memory or a file, within the budget."""

import logging
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from hwsafe import host_memory
from hwsafe.errors import BackupError, OutOfMemoryError
from hwsafe.memory.link import Buffer, Bytes, Link

# The most that one store holds.
STORE_BYTES = 64 << 20

_logger = logging.getLogger("hwsafe")


class Store(Protocol):
    kind: str
    size: int
    address: int  # As kernels see it, or zero if they cannot reach it.

    def write(self, offset: int, source: Bytes) -> None: ...

    def read(self, target: Bytes) -> None: ...


class _Budget:
    """The host memory that all backups of this process hold."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A store may be collected while the lock is held.
        self._held = 0
        self._arriving = 0

    def allocate(self, link: Link, size: int, pinned: bool, limit: int | None) -> Buffer | None:
        # Measured for every store, so that ranks which sleep together see each other's backups.
        room = host_memory.measure()
        with self._lock:
            spare = room.available - room.total // 10 - self._arriving
            if size > spare or (limit is not None and self._held + size > limit):
                return None
            self._held += size
            self._arriving += size
        try:
            buffer = link.buffer(size, pinned=pinned)
        except BaseException:
            self._give_back(size)
            raise
        finally:
            with self._lock:
                self._arriving -= size
        weakref.finalize(buffer.bytes, self._give_back, size).atexit = False  # type: ignore[misc, unused-ignore]
        return buffer

    def _give_back(self, size: int) -> None:
        with self._lock:
            self._held -= size


_budget = _Budget()


class MemoryStore:
    def __init__(self, buffer: Buffer) -> None:
        self._bytes, self.address = buffer
        self.size = len(self._bytes)
        self.kind = "pinned" if self.address else "pageable"

    def write(self, offset: int, source: Bytes) -> None:
        self._bytes[offset : offset + len(source)] = source

    def read(self, target: Bytes) -> None:
        target[:] = self._bytes[: len(target)]


class BackupFile:
    """An unlinked, private, sparse file with a slot of STORE_BYTES for each store."""

    def __init__(self, link: Link, folder: str | None) -> None:
        self._native = link.native
        self._process = os.getpid()
        self._folder = folder
        self._free_slots: list[int] = []
        self._slots = 0
        with self.failing_as("create"):
            self._folder = folder or tempfile.gettempdir()
            file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        self.descriptor = file.fileno()
        weakref.finalize(self, file.close).atexit = False  # type: ignore[misc, unused-ignore]

    @contextmanager
    def failing_as(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BackupError(
                error.errno,
                f"cannot {action} the backup file in {self._folder}: {error.strerror or error}; "
                f"make room there, or set backup_dir",
            ) from error

    def take_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        self._slots += 1
        return (self._slots - 1) * STORE_BYTES

    def free_slot(self, start: int) -> None:
        # A forked child shares the file, whose contents are still its parent's.
        if os.getpid() == self._process:
            self._native.punch_hole(self.descriptor, start, STORE_BYTES)
            self._free_slots.append(start)

    def flush(self) -> None:
        """A write that fails late must fail the sleep, while the data is still in place."""
        with self.failing_as("write"):
            os.fdatasync(self.descriptor)


class FileStore:
    kind = "file"
    address = 0

    def __init__(self, file: BackupFile, size: int) -> None:
        self.size = size
        self._file = file
        self._start = file.take_slot()
        weakref.finalize(self, file.free_slot, self._start).atexit = False  # type: ignore[misc, unused-ignore]

    def write(self, offset: int, source: Bytes) -> None:
        done = 0
        with self._file.failing_as("write"):
            while done < len(source):
                done += os.pwrite(
                    self._file.descriptor, source[done:].data, self._start + offset + done
                )

    def read(self, target: Bytes) -> None:
        done = 0
        with self._file.failing_as("read"):
            while done < len(target):
                count = os.preadv(self._file.descriptor, [target[done:].data], self._start + done)
                if count == 0:
                    raise OSError(0, "it has been cut short")
                done += count


class Stores:
    """Makes one backup's stores, each of the best kind for which there is room."""

    def __init__(self, link: Link, kind: str, folder: str | None, budget: int | None) -> None:
        self._link, self._kind, self._folder, self._budget = link, kind, folder, budget
        self._lock = threading.Lock()
        self._file: BackupFile | None = None

    def make(self, size: int) -> Store:
        for pinned in {"pinned": (True, False), "pageable": (False,), "file": ()}[self._kind]:
            try:
                buffer = _budget.allocate(self._link, size, pinned, self._budget)
            except OutOfMemoryError:
                continue
            if buffer is None:
                break
            return MemoryStore(buffer)
        with self._lock:
            if self._file is None:
                self._file = BackupFile(self._link, self._folder)
                if self._kind != "file":
                    _logger.warning("a backup exceeds the host budget, and spills to a file")
            return FileStore(self._file, size)

    def flush(self) -> None:
        if self._file is not None:
            self._file.flush()
