"""The backends that exist: hwsafe's own, and those of the `hwsafe.backends` entry points."""

import functools
from collections.abc import Iterator
from importlib.metadata import EntryPoint, entry_points

from hwsafe.backends.base import Backend
from hwsafe.errors import BackendError

GROUP = "hwsafe.backends"
# Raised whenever a change to Backend or to the native interface would break a third party's.
API_VERSION = 1

_OWN = {
    "ascend": "hwsafe.backends.ascend:AscendBackend",
    "cuda": "hwsafe.backends.cuda:CudaBackend",
    "rocm": "hwsafe.backends.rocm:for_this_torch",
    "host": "hwsafe.backends.host:HostBackend",
}


@functools.cache
def _entries() -> dict[str, list[EntryPoint]]:
    """In order of preference: third parties were installed on purpose, and the host comes last."""
    own = [EntryPoint(name, value, GROUP) for name, value in _OWN.items()]
    entries: dict[str, list[EntryPoint]] = {}
    for entry in [*entry_points(group=GROUP), *own]:
        entries.setdefault(entry.name.lower(), []).append(entry)
    return entries


def names() -> list[str]:
    return list(_entries())


@functools.cache
def load(name: str) -> Backend:
    entry, *rivals = _entries()[name]
    if rivals:
        raise BackendError(
            f"the backend name {name!r} is taken by both {entry.value} and {rivals[0].value}; "
            f"uninstall one"
        )
    try:
        made = entry.load()()
    except Exception as error:
        raise BackendError(f"the backend {entry.value} cannot be loaded: {error!r}") from error
    if not isinstance(made, Backend) or made.name != name:
        raise BackendError(f"{entry.value} must make a hwsafe.Backend whose name is {name!r}")
    if name not in _OWN and made.api_version != API_VERSION:
        raise BackendError(
            f"{entry.value} has api_version {made.api_version} but this hwsafe has {API_VERSION}"
        )
    return made


def loadable() -> Iterator[Backend]:
    for name in names():
        try:
            yield load(name)
        except BackendError:
            continue


def detect() -> str:
    """A third party's backend that cannot be loaded is an error: its device may well be here."""
    return next(name for name in names() if load(name).why_absent() is None)
