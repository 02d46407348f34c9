"""Wrapping a function or a method for as long as the sanitizer is on."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from hwsafe import _torch

Hooks = Iterator[AbstractContextManager[Any]]


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls to `owner.name` go to `wrapper`, which is given the original as its first argument."""
    original, inherited = getattr(owner, name), name not in vars(owner)
    assign = _torch.set_method if isinstance(owner, type) else setattr

    @functools.wraps(original)
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    assign(owner, name, replacement)
    try:
        yield
    finally:
        delattr(owner, name) if inherited else assign(owner, name, original)


def followed_by(note: Callable[..., object]) -> Callable[..., Any]:
    """A wrapper that gives `note` the result and the arguments of each call."""

    def wrapper(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        note(result, *arguments, **keywords)
        return result

    return wrapper
