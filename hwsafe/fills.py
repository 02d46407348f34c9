"""A fill value as the bytes that native code writes."""

import cmath
import functools
import numbers

import torch

from hwsafe.errors import ArgumentError, ArgumentTypeError

# An element's bytes repeated to 16, as two little-endian words.
Pattern = tuple[int, int]


def byte_pattern(byte: int) -> Pattern:
    return (byte * 0x0101010101010101,) * 2


def fill_pattern(call: str, value: object, dtype: torch.dtype) -> Pattern:
    """Floats are rounded to `dtype`. A value that would become another is refused."""
    if not isinstance(value, numbers.Complex):
        raise ArgumentTypeError(f"{call}: fill must be a number, not {type(value).__name__}")
    # The text tells apart what compares equal, such as 0.0 and -0.0, and makes NaN equal itself.
    text = str(int(value)) if isinstance(value, numbers.Integral) else repr(complex(value))
    pattern = _encode(text, dtype)
    if pattern is None:
        raise ArgumentError(f"{call}: fill is {value!r}, which {dtype} cannot hold")
    return pattern


@functools.lru_cache(maxsize=256)
def _encode(text: str, dtype: torch.dtype) -> Pattern | None:
    if text in ("0", "0j"):
        return byte_pattern(0)
    number = complex(text)
    if number.imag and not dtype.is_complex:
        return None
    exact = not (dtype.is_floating_point or dtype.is_complex)
    value = number if dtype.is_complex else number.real if "j" in text else int(text)
    try:
        element = torch.tensor([value], dtype=dtype, device="cpu")
        kept = element.item()
        too_large = not exact and torch.finfo(dtype).max < abs(number.real) < cmath.inf
    except (RuntimeError, OverflowError, ValueError, TypeError):
        return None
    if too_large or (kept != value if exact else _kind(kept) != _kind(number)):
        return None
    raw = bytes(element.view(torch.uint8).tolist()) * 16
    return int.from_bytes(raw[:8], "little"), int.from_bytes(raw[8:16], "little")


def _kind(number: complex) -> tuple[bool, bool]:
    return cmath.isnan(number), cmath.isinf(number)
