"""Settings, and the order in which their sources apply."""

import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from hwsafe.config.schema import SETTINGS, Settings
from hwsafe.config.sources import Source, from_environment, from_file, from_table

__all__ = ["Settings", "configure", "explain", "settings"]

_contexts: ContextVar[tuple[Source, ...]] = ContextVar("hwsafe.configure", default=())


@contextmanager
def configure(
    *, regions: Mapping[str, Mapping[str, object]] | None = None, **general: object
) -> Iterator[None]:
    """Overrides settings for the calls that this thread or task makes inside the block.

    `regions` maps a tag to settings for that tag alone. A bad key or value raises `ConfigError`.
    """
    table = {**general, "regions": {} if regions is None else regions}
    token = _contexts.set((from_table("hwsafe.configure", table), *_contexts.get()))
    try:
        yield
    finally:
        _contexts.reset(token)


@functools.cache
def _anchored(path: str) -> str:
    """A relative path keeps its first meaning when the program changes its working directory."""
    return os.path.abspath(os.path.expanduser(path))


def sources() -> list[Source]:
    """Strongest first. They are read anew each time, so an operator's edit needs no restart."""
    found = [*_contexts.get(), *from_environment(os.environ)]
    if path := os.environ.get("HWSAFE_CONFIG", "").strip():
        found.append(from_file(_anchored(path)))
    return found


def explain(tag: str | None = None) -> dict[str, tuple[Any, str]]:
    """Each setting's value for `tag`, with the name of the source that it comes from."""
    explained = {key: (setting.default, "default") for key, setting in SETTINGS.items()}
    for source in reversed(sources()):
        for key, value in source.values_for(tag).items():
            explained[key] = (value, source.name)
    return explained


def settings(tag: str | None = None) -> Settings:
    """The settings in force now for `tag`, or the general ones."""
    return Settings(**{key: value for key, (value, _) in explain(tag).items()})
