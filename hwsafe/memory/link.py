"""The path between one device and the host: streams of hwsafe's own, and pinned buffers."""

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from hwsafe.backends import Backend

Bytes = npt.NDArray[np.uint8]


class Buffer(NamedTuple):
    """Zeroed host memory that lives as long as `bytes` or a view of it does."""

    bytes: Bytes
    address: int  # As kernels see it. Zero unless it is pinned.


class Link:
    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.backend, self.device, self.native = backend, device, backend.native
        self._index = device.index or 0
        # Two for transfers, so that one kernel's tail overlaps the next, and one for scrubs.
        *self.transfer_queues, self.scrub_queue = (self.native.Queue(self._index) for _ in range(3))
        key = self.buffer(self.native.KEY_BYTES)
        key.bytes[:] = np.frombuffer(os.urandom(len(key.bytes)), np.uint8)
        self.scrub_queue.prepare(key.address)
        self.scrub_queue.wait()

    def buffer(self, size: int, *, pinned: bool = True) -> Buffer:
        memory = self.native.HostBuffer(size, self._index, pinned)
        return Buffer(np.frombuffer(memory, np.uint8), memory.device_address)


link_to = functools.cache(Link)


class Lane:
    """A queue, with a pinned buffer for the stores that the device cannot reach."""

    def __init__(self, link: Link, queue: Any) -> None:
        self.queue = queue
        self.afterwards: Callable[[], None] | None = None
        self._link = link
        self._bounce: Buffer | None = None

    def settle(self) -> None:
        self.queue.wait()
        afterwards, self.afterwards = self.afterwards, None
        if afterwards is not None:
            afterwards()

    def bounce(self, size: int) -> Buffer:
        """Waits until the buffer is free, while the other lane keeps the device busy."""
        self.settle()
        if self._bounce is None or len(self._bounce.bytes) < size:
            self._bounce = None  # Freed before its successor is pinned.
            self._bounce = self._link.buffer(1 << (size - 1).bit_length())
        return self._bounce


class Transfer:
    """Work queued on a link. On leaving, none is in flight, so its memory may be freed."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._lanes = [Lane(link, queue) for queue in link.transfer_queues]
        self._turns = itertools.cycle(self._lanes)

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self.settle()
        except BaseException as error:
            failure = type(error)
            raise
        finally:
            if failure is not None:
                self._link.backend.synchronize(self._link.device)

    def lane(self) -> Lane:
        return next(self._turns)

    def settle(self) -> None:
        for lane in self._lanes:
            lane.settle()
        self._link.scrub_queue.wait()
