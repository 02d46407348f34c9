"""The pytest plugin through which a child takes the supervisor's orders and tells it what happens.

Both go through files in the child's first working directory.
"""

import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

import hypothesis
import pytest
import torch

import hwsafe
from hwsafe.conformance import harness

_FOLDER = Path.cwd()
_reports: list[pytest.TestReport] = []


def _tell(**event: Any) -> None:
    with (_FOLDER / "events").open("a") as file:
        print(json.dumps(event), file=file)


def _clause(item: pytest.Item) -> str:
    return str(next(item.iter_markers("clause")).args[0])


def _facts() -> dict[str, Any]:
    backend = hwsafe.backend()
    return {
        "backend": backend.name,
        "runtime": backend.runtime(),
        "capabilities": sorted(backend.capabilities),
        "torch": str(torch.__version__),
        "device": None,
        "driver": None,
        **backend.describe(),
    }


@pytest.hookimpl(trylast=True)
def pytest_configure() -> None:
    # Shrinking a failure can take minutes, and every step of it runs the faulty code again.
    hypothesis.settings.register_profile(
        "supervised", hypothesis.settings.get_profile("hwsafe"), phases=[hypothesis.Phase.generate]
    )
    hypothesis.settings.load_profile("supervised")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    orders = json.loads((_FOLDER / "orders").read_text())
    items[:] = [one for one in items if not orders["clauses"] or _clause(one) in orders["clauses"]]
    try:
        facts = _facts()
    except hwsafe.Error as error:
        facts, items[:] = {"error": str(error)}, []
    cases = [(one.nodeid, _clause(one), bool(one.get_closest_marker("alone"))) for one in items]
    _tell(facts=facts, cases=cases)
    if orders["names"] is not None:
        items[:] = [one for one in items if one.nodeid in orders["names"]]


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _reports.append(report)


def _outcome(item: pytest.Item) -> tuple[str, str]:
    if failed := [report.longreprtext for report in _reports if report.failed]:
        return "fail", "\n".join(failed)
    if skipped := [report.longreprtext for report in _reports if report.skipped]:
        needed = {marker.args[0] for marker in item.iter_markers("needs")}
        if missing := needed - hwsafe.backend().capabilities:
            return "unsupported", f"needs {', '.join(sorted(missing))}"
        return "fail", f"skipped within a claimed capability: {skipped[0]}"
    return ("not provoked", "; ".join(harness.unprovoked)) if harness.unprovoked else ("pass", "")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    _reports.clear()
    _tell(name=item.nodeid)
    result = yield
    outcome, detail = _outcome(item)
    seconds, notes = sum(report.duration for report in _reports), dict(item.user_properties)
    _tell(name=item.nodeid, outcome=outcome, detail=detail, seconds=seconds, notes=notes)
    if outcome == "fail":
        try:
            hwsafe.backend().synchronize(hwsafe.backend().device)
            harness.close_regions()
        except Exception:  # A device fault would fail every later case of this process too.
            item.session.shouldstop = "the device is in error"
    return result
