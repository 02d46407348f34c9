"""The pytest plugin of the suite: its markers and fixtures. Load it with `-p`."""

import os
from collections.abc import Iterator

import hypothesis
import pytest
import torch

import hwsafe
from hwsafe.conformance import harness
from hwsafe.conformance.clauses import CLAUSES

hypothesis.settings.register_profile(
    "hwsafe",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--require-provoked",
        action="store_true",
        help="fail a hazard test whose unprotected control did not fail",
    )


def pytest_configure(config: pytest.Config) -> None:
    hypothesis.settings.load_profile("hwsafe")
    for marker in (
        "clause(id): the clause of the contract that the test checks",
        "needs(capability): only for backends that claim this capability",
        "alone: measures or fills the whole device, so nothing else may be using it",
    ):
        config.addinivalue_line("markers", marker)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        for marker in item.iter_markers("clause"):
            if marker.args[0] not in CLAUSES:
                raise pytest.UsageError(
                    f"{item.nodeid} cites the unknown clause {marker.args[0]!r}"
                )


def pytest_runtest_setup(item: pytest.Item) -> None:
    for marker in item.iter_markers("needs"):
        if marker.args[0] not in hwsafe.backend().capabilities:
            pytest.skip(f"the {hwsafe.backend().name} backend has no {marker.args[0]}")


@pytest.fixture
def device() -> torch.device:
    return hwsafe.backend().device


@pytest.fixture(autouse=True)
def _isolated(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    # The cases assume the default settings, whatever this machine's operator has chosen.
    for name in [name for name in os.environ if name.startswith("HWSAFE_")]:
        if name.removeprefix("HWSAFE_") not in ("BACKEND", "BACKUP_DIR", "ENGINE"):
            monkeypatch.delenv(name)
    torch.manual_seed(0)
    harness.unprovoked.clear()
    yield
    harness.close_regions()
    if harness.unprovoked and request.config.getoption("--require-provoked"):
        pytest.fail(f"not provoked: {'; '.join(harness.unprovoked)}")
