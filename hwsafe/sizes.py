"""Byte counts as people write them."""

import re
from fractions import Fraction

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_bytes(text: str) -> int | None:
    """The bytes in a size such as "512 MiB" or "1.5GB", or None if it is not one."""
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*([a-z]*)", text.lower())
    if match is None or match[2] not in _UNITS:
        return None
    return int(Fraction(match[1]) * _UNITS[match[2]])


def format_bytes(count: float) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if count >= _UNITS[unit.lower()]:
            return f"{count / _UNITS[unit.lower()]:.2f} {unit}"
    return f"{count:.0f} B"
