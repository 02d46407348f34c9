"""Finding the tensors in whatever holds them."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterable, Mapping, ValuesView
from types import GeneratorType, SimpleNamespace

import torch

from hwsafe.errors import ArgumentTypeError

_SCALARS = frozenset((type(None), bool, int, float, str, bytes))
# These may well hold tensors, but looking would use them up.
_ITERATORS = (GeneratorType, itertools.chain, filter, map, zip)


def _parts(value: object, attributes: bool) -> Iterable[object] | None:
    if isinstance(value, torch.nn.Module):
        plain = vars(value).values() if attributes else ()
        return [*value.parameters(False), *value.buffers(False), *value.children(), *plain]
    if isinstance(value, SimpleNamespace):
        return vars(value).values()
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset | deque | ValuesView):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__"):
        return [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    return None


def tensors_in(call: str, holder: object, *, attributes: bool = True) -> list[torch.Tensor]:
    """The tensors in a module, or in lists, dicts and dataclasses nested to any depth.

    Other values inside a container are passed over. A wrapper subclass gives its inner tensors.
    A module gives its parameters and buffers, and with `attributes` what its others hold too.
    """
    found: list[torch.Tensor] = []
    seen: dict[int, object] = {}  # Keeps each value alive, so that its id is not reused.
    pending = [holder]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if (parts := _parts(value, attributes)) is not None:
            pending.extend(reversed([part for part in parts if type(part) not in _SCALARS]))
        elif isinstance(value, torch.Tensor):
            if value.layout != torch.strided:
                raise ArgumentTypeError(f"{call}: a tensor has layout {value.layout}, not strided")
            found.append(value)
        elif isinstance(value, _ITERATORS):
            raise ArgumentTypeError(
                f"{call}: a {type(value).__name__} cannot be searched; make a list of it"
            )
        elif value is holder:
            raise ArgumentTypeError(
                f"{call}: expected a tensor, a module, or a list, dict or dataclass of them, "
                f"not {type(value).__name__}"
            )
    return found
