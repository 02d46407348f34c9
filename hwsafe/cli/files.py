"""The reports that a command writes at the end of a run that may be long."""

import os
from pathlib import Path

from hwsafe.errors import ArgumentError


def require_writable(command: str, path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ArgumentError(f"{command}: cannot write {path}; name a file in a writable folder")


def save(command: str, path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise ArgumentError(f"{command}: cannot write {path}: {error.strerror}") from None
