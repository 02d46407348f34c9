"""Reading settings from a table, the environment and a TOML file."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from hwsafe.config.schema import SETTINGS
from hwsafe.errors import ConfigError, list_choices

FILE_VERSION = 1
_MAX_FILE_BYTES = 1 << 20
_PREFIX = "HWSAFE_"
# Variables that are not settings of a region. Those that start with BUILD_ belong to the build.
_OTHER_VARIABLES = ("BACKEND", "CONFIG", "ENGINE")


@dataclass
class Source:
    name: str
    # By tag in lower case. The general settings are under None.
    values: dict[str | None, dict[str, object]] = field(default_factory=dict)

    def values_for(self, tag: str | None) -> dict[str, object]:
        own = self.values.get(tag.strip().lower(), {}) if tag else {}
        return self.values.get(None, {}) | own

    def add(self, tag: str | None, key: str, value: object) -> None:
        where = self.name if tag is None else f"{self.name}, region {tag!r}"
        known = [name for name, setting in SETTINGS.items() if tag is None or setting.per_region]
        if key not in known:
            raise ConfigError(f"{where}: {key!r} is not one of the settings {list_choices(known)}")
        values = self.values.setdefault(tag and tag.lower(), {})
        if key in values:
            raise ConfigError(f"{where}: {key} is set twice")
        try:
            values[key] = SETTINGS[key].parse(value.strip() if isinstance(value, str) else value)
        except ValueError as error:
            raise ConfigError(f"{where}: {key} is {value!r} but must be {error}") from None


def _entries(where: str, table: object) -> Iterator[tuple[str, object]]:
    if not isinstance(table, Mapping):
        raise ConfigError(f"{where} is {table!r} but must be a table")
    return ((str(key).strip().lower(), value) for key, value in table.items())


def from_table(name: str, table: Mapping[str, object]) -> Source:
    source = Source(name)
    for key, value in _entries(name, table):
        if key != "regions":
            source.add(None, key, value)
            continue
        for tag, settings in _entries(f"{name}: regions", value):
            for own_key, own_value in _entries(f"{name}: regions.{tag}", settings):
                source.add(tag, own_key, own_value)
    return source


def from_environment(environment: Mapping[str, str]) -> Iterator[Source]:
    """A variable holds a value, entries of the form tag=value, or both, between commas."""
    for name in [name for name in environment if name.startswith(_PREFIX)]:
        key, text = name.removeprefix(_PREFIX), environment[name].strip()
        if key in _OTHER_VARIABLES or key.startswith("BUILD_") or not text:
            continue
        if key.lower() not in SETTINGS:
            known = (_PREFIX + other.upper() for other in (*SETTINGS, *_OTHER_VARIABLES))
            raise ConfigError(f"{name} is not one of the variables {', '.join(known)}")
        source = Source(name)
        if SETTINGS[key.lower()].per_region:
            for entry in filter(str.strip, text.split(",")):
                tag, _, value = entry.rpartition("=")
                source.add(tag.strip() or None, key.lower(), value)
        else:
            source.add(None, key.lower(), text)
        yield source


def read_toml(purpose: str, path: str) -> dict[str, object]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise ValueError("it is larger than 1 MiB")
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{purpose}: {path} must be saved as UTF-8: {error}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{purpose}: cannot read {path} as TOML: {error}") from None


def from_file(path: str) -> Source:
    table = read_toml("HWSAFE_CONFIG", path)
    for key in [key for key in table if key.lower() == "version"]:
        if (version := table.pop(key)) != FILE_VERSION:
            raise ConfigError(
                f"{path}: version is {version!r} but this hwsafe reads {FILE_VERSION}"
            )
    return from_table(path, table)
