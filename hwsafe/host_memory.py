"""The host's memory: how much this process may still take, and some that no region captures."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch


class Room(NamedTuple):
    total: int
    available: int


def unrouted_bytes(count: int) -> torch.Tensor:
    """Zeroed CPU memory that `safe_map` does not capture, since NumPy allocates it."""
    words = np.zeros(count // 16 + 1, np.complex128)  # Aligned for every dtype.
    return torch.from_numpy(words.view(np.uint8))[:count]


def _counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def _cgroup_rooms(root: Path) -> Iterator[Room]:
    """One for each limit on this process's cgroup and its ancestors, in either version."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            mount, limit, usage, prefix = "", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, prefix = "memory", "total_"
            limit, usage = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        for group in (Path(name), *Path(name).parents):
            folder = root / "sys/fs/cgroup" / mount / group.relative_to("/")
            try:
                total = int((folder / limit).read_text())
                used = int((folder / usage).read_text())
                stat = _counters(folder / "memory.stat")
            except (OSError, ValueError):  # Not visible from this container, or "max".
                continue
            cache = sum(stat.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
            yield Room(total, max(total - used + cache, 0))


def measure(root: Path = Path("/")) -> Room:
    """The tightest of the machine's memory and the cgroup's limits. File cache counts as free."""
    machine = _counters(root / "proc/meminfo")
    rooms = [Room(machine["MemTotal"] << 10, machine["MemAvailable"] << 10)]
    if (root / "proc/self/cgroup").exists():
        rooms += _cgroup_rooms(root)
    return Room(min(room.total for room in rooms), min(room.available for room in rooms))
