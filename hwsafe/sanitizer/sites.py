"""Finding the user's line behind a call."""

import contextlib
import functools
import os
import sys
from types import FrameType
from typing import NamedTuple

import torch

import hwsafe

_HWSAFE = os.path.dirname(hwsafe.__file__) + os.sep
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, _HWSAFE, contextlib.__file__)
_MEMORY = os.path.join(_HWSAFE, "memory", "")
_SUITE = os.path.join(_HWSAFE, "conformance", "")


class Site(NamedTuple):
    file: str
    line: int
    function: str


UNKNOWN = Site("<unknown>", 0, "")


@functools.lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES) or file.startswith(_SUITE)


def locate() -> tuple[Site, bool]:
    """The innermost line outside torch and hwsafe, and whether a region is acting for it.

    Only this one frame is kept: a whole stack for every operator would cost more than all the
    checks together.
    """
    frame: FrameType | None = sys._getframe(1)
    by_region = False
    while frame is not None:
        code = frame.f_code
        file = code.co_filename
        if _is_users(file):
            return Site(file, frame.f_lineno, code.co_name), by_region
        by_region = by_region or file.startswith(_MEMORY)
        frame = frame.f_back
    return UNKNOWN, by_region


def here() -> Site:
    return locate()[0]
