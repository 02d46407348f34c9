"""Asking the driver about memory by another route than the backend's own."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

import hwsafe


def process_status(key: str) -> int:
    """A line of /proc/self/status, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{key}:"))


def open_files() -> int:
    return len(os.listdir("/proc/self/fd"))


def used_bytes() -> int:
    """The memory in use on the device. Only differences between two readings mean anything."""
    backend = hwsafe.backend()
    if backend.device_type == "cpu":
        return process_status("RssAnon")
    backend.synchronize(backend.device)
    return -backend.ask_driver_free_bytes()


def is_mapped(address: int) -> bool | None:
    """None if this driver cannot be asked."""
    if hwsafe.backend().device_type != "cpu":
        return hwsafe.backend().ask_driver_is_mapped(address)
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end:
            return permissions.startswith("rw")
    return False


@contextmanager
def crowded(leave: int) -> Iterator[None]:
    """Takes the device's memory, as another process would, until about `leave` bytes are free."""
    backend = hwsafe.backend()
    if backend.device_type == "cpu":
        limits = resource.getrlimit(resource.RLIMIT_DATA)
        # Python itself has to go on running.
        allowed = process_status("VmData") + max(leave, 32 << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (allowed, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, limits)
        return

    backend.empty_cache()
    taken, size = [], 1 << 40
    while size >= 1 << 20:
        try:
            if backend.free_bytes(backend.device) - size < leave:
                raise torch.OutOfMemoryError
            taken.append(torch.empty(size, dtype=torch.uint8, device=backend.device))
        except torch.OutOfMemoryError:
            size //= 2
    try:
        yield
    finally:
        taken.clear()
        backend.empty_cache()
