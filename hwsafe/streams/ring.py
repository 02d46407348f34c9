"""The pinned buffers behind `Staging` and decode metadata."""

import weakref
from typing import Any

from hwsafe.backends import Backend
from hwsafe.streams.holding import holder


def make_ring(user: object, backend: Backend) -> Any:
    """A native ring whose buffers outlive `user` for as long as the device still reads them."""
    ring = backend.native.Ring(backend.pinned_bytes)
    weakref.finalize(user, _retire, backend.native, ring).atexit = False  # type: ignore[misc, unused-ignore]
    return ring


def _retire(native: Any, ring: Any) -> None:
    if not ring.done():
        holder.hold_until(native, ring)
