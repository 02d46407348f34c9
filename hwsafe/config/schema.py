"""What can be set, and to what."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from hwsafe.errors import list_choices
from hwsafe.sizes import parse_bytes

# The byte that each scrub policy writes.
SCRUB_BYTES: Mapping[str, int | None] = {"zero": 0x00, "poison": 0xFF, "none": None}


@dataclass(frozen=True)
class Settings:
    """None stands for "auto". docs/configuration.md says what each setting does."""

    scrub: str
    backup: str | None
    keep_backup: bool
    pack: bool | None
    backup_dir: str | None
    host_budget: int | None
    progress: bool
    recycle_addresses: bool | None


@dataclass(frozen=True)
class Setting:
    default: object
    # Takes a value without outer spaces. Raises ValueError with what the value must be.
    parse: Callable[[object], object]
    per_region: bool = True


def _one_of(choices: Mapping[str, object]) -> Callable[[object], object]:
    def parse(value: object) -> object:
        if isinstance(value, str | int) and (text := str(value).lower()) in choices:
            return choices[text]
        raise ValueError(f"one of {list_choices(choices)}")

    return parse


def _size(value: object) -> int | None:
    if str(value).lower() == "auto":
        return None
    if isinstance(value, str | int) and (size := parse_bytes(str(value))) is not None:
        return size
    raise ValueError("'auto', a number of bytes, or a size such as '32GiB'")


def _folder(value: object) -> str | None:
    if str(value).lower() == "auto":
        return None
    if isinstance(value, str | os.PathLike) and os.path.isdir(path := os.path.expanduser(value)):
        return str(os.path.abspath(path))
    raise ValueError("'auto' or a folder that exists")


_SWITCH = {"true": True, "false": False, "1": True, "0": False}

SETTINGS: Mapping[str, Setting] = {
    "scrub": Setting("zero", _one_of({name: name for name in SCRUB_BYTES})),
    "backup": Setting(
        None, _one_of({"auto": None, "pinned": "pinned", "pageable": "pageable", "file": "file"})
    ),
    "keep_backup": Setting(True, _one_of(_SWITCH)),
    "pack": Setting(None, _one_of({"auto": None, **_SWITCH})),
    "backup_dir": Setting(None, _folder, per_region=False),
    "host_budget": Setting(None, _size, per_region=False),
    "progress": Setting(True, _one_of(_SWITCH), per_region=False),
    "recycle_addresses": Setting(None, _one_of({"auto": None, **_SWITCH}), per_region=False),
}
