"""The state behind each Region, and the table of those that are open."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from hwsafe import config
from hwsafe.backends import Backend
from hwsafe.errors import ArgumentTypeError, AsleepError, StateError, UnknownTagError, list_choices
from hwsafe.memory.arena import Arena

ON_SLEEP = ("offload", "discard")


@dataclass(eq=False)
class Tag:
    name: str
    on_sleep: str
    backend: Backend
    device: torch.device  # The one last named. Without an index it is the current device.
    region: Any = None
    scrub: str | None = None  # An argument, which beats the configuration.
    asleep: bool = False
    closed: bool = False
    arenas: dict[torch.device, Arena] = field(default_factory=dict)
    before_sleep: dict[int, Callable[[], object]] = field(default_factory=dict)
    after_wake: dict[int, Callable[[], object]] = field(default_factory=dict)

    # These belong to hwsafe.memory.gate.
    users: Counter[int] = field(default_factory=Counter)
    waiters: int = 0
    changer: int | None = None

    def arena(self, device: torch.device) -> Arena:
        with lock:
            if device not in self.arenas:
                # Replaced and not changed, so that a reader needs no lock.
                self.arenas = {**self.arenas, device: Arena(self.backend, device)}
            return self.arenas[device]

    def scrub_policy(self) -> str:
        return self.scrub or config.settings(self.name).scrub

    def require_open(self, call: str) -> None:
        if self.closed:
            raise StateError(f"{call}: region {self.name!r} is closed; call safe_map for a new one")

    def require_awake(self, call: str) -> None:
        self.require_open(call)
        if self.asleep:
            raise AsleepError(
                f"{call}: region {self.name!r} is asleep; call hwsafe.wake({self.name!r}) first"
            )


lock = threading.RLock()
open_tags: dict[str, Tag] = {}


def select(call: str, names: Iterable[object]) -> list[Tag]:
    """The tags of these names or Regions, each once."""
    chosen: dict[Tag, None] = {}
    for name in names:
        if isinstance(tag := getattr(name, "_tag", None), Tag):
            tag.require_open(call)
        elif not isinstance(name, str):
            raise ArgumentTypeError(
                f"{call}: a tag is a str or a Region, not {type(name).__name__}"
            )
        elif (tag := open_tags.get(name)) is None:
            known = list_choices(open_tags) or "none"
            raise UnknownTagError(
                f"{call}: no region has the tag {name!r}; the open ones are {known}"
            )
        chosen[tag] = None
    return list(chosen)


def tag_of(tensor: torch.Tensor) -> Tag | None:
    address, device = tensor.untyped_storage().data_ptr(), tensor.device
    for tag in list(open_tags.values()):
        if (arena := tag.arenas.get(device)) is not None:
            segment = arena.table.find(address)
            if segment is None:
                return None
            if segment.owner == arena.owner:
                return tag
    return None
