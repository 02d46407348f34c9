"""Runs every test under the sanitizer: `pytest -p hwsafe.sanitizer.plugin`."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext

import pytest

from hwsafe.sanitizer import sanitize


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_sanitize: run this test without hwsafe's sanitizer")


def _scope(item: pytest.Item) -> AbstractContextManager[object]:
    return nullcontext() if item.get_closest_marker("no_sanitize") else sanitize()


@pytest.fixture(autouse=True)
def _hwsafe_sanitize(request: pytest.FixtureRequest) -> Iterator[None]:
    """Begins before the test's other fixtures, so that it sees where their tensors are made."""
    with _scope(request.node):
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """What is found when the test ends then fails the test, and not its teardown."""
    with _scope(item):
        return (yield)
