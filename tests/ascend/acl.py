"""Steering and questioning the simulated ACL runtime."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager

OUT_OF_MEMORY, DRIVER_ERROR = 207001, 507899


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL("libascendcl.so")
    loaded.aclsimCount.restype = ctypes.c_int64
    loaded.aclsimTakeViolations.restype = ctypes.c_char_p
    return loaded


def count(what: str) -> int:
    """Calls to an entry point, "waits", or live "reservations", "physical", "pinned", "events"."""
    return library().aclsimCount(what.encode())


def take_violations() -> list[str]:
    return library().aclsimTakeViolations().decode().splitlines()


@contextmanager
def failing(function: str, number: int = 1, code: int = DRIVER_ERROR) -> Iterator[None]:
    library().aclsimFail(function.encode(), ctypes.c_int64(number), code)
    try:
        yield
    finally:
        library().aclsimFail(function.encode(), ctypes.c_int64(0), 0)
