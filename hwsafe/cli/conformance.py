"""Hold a backend to every clause of the contract. It wants the device to itself."""

import argparse
import importlib.util
import json
import signal
import sys
from pathlib import Path
from typing import Any

from hwsafe.cli import files
from hwsafe.cli.tables import print_table
from hwsafe.conformance import report as reports
from hwsafe.conformance.clauses import CLAUSES
from hwsafe.conformance.supervisor import Case, Supervisor
from hwsafe.errors import ArgumentError, BackendError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", metavar="NAME", help="the backend to test; default the selected one")
    add("--report", metavar="FILE", type=Path, help="write the JSON report here")
    add("--junit", metavar="FILE", type=Path, help="write JUnit XML here")
    add("--known-failures", metavar="FILE", help="TOML of the clauses expected to fail, and why")
    add("--clause", metavar="ID", action="append", default=[], help="only this clause; repeatable")
    add("--jobs", metavar="N", type=int, default=1, help="processes that share the device")
    add("--timeout", metavar="SECONDS", type=float, default=600, help="for each case; default 600")


def _check(options: argparse.Namespace) -> None:
    for module in ("pytest", "hypothesis"):
        if importlib.util.find_spec(module) is None:
            raise BackendError(f"conformance: {module} is missing; install hwsafe[conformance]")
    for clause in options.clause:
        if clause not in CLAUSES:
            raise ArgumentError(f"conformance: {clause!r} is not one of {', '.join(CLAUSES)}")
    if options.jobs < 1 or not options.timeout > 0:
        raise ArgumentError("conformance: --jobs and --timeout must be positive")
    if options.report and options.junit and options.report.resolve() == options.junit.resolve():
        raise ArgumentError("conformance: --report and --junit name the same file")
    for path in filter(None, (options.report, options.junit)):
        files.require_writable("conformance", path)


def _show_progress(case: Case) -> None:
    marks = {"pass": ".", "fail": "F", "unsupported": "-", "not provoked": "?"}
    print(marks[case.outcome or "fail"], end="", file=sys.stderr, flush=True)


def _show_outcomes(report: dict[str, Any], cases: list[Case], failed: list[str]) -> None:
    for case in cases:
        if case.outcome == "not provoked" or (case.outcome == "fail" and case.clause in failed):
            print(f"{case.name}: {case.outcome}\n{case.detail}\n")
    rows = [
        (
            clause,
            one["outcome"],
            one["reason"] or ", ".join(f"{n} {kind}" for kind, n in one["cases"].items()),
        )
        for clause, one in report["clauses"].items()
    ]
    title = f"{report['backend']} on a {report['runtime']} runtime: {len(failed)} clauses fail"
    print_table(title, ("Clause", "Outcome", "Cases"), rows)


def run(options: argparse.Namespace) -> int:
    _check(options)
    known = reports.read_known_failures(options.known_failures) if options.known_failures else {}
    variables = {} if options.backend is None else {"HWSAFE_BACKEND": options.backend}
    supervisor = Supervisor(
        variables, options.clause, options.timeout, options.jobs, _show_progress
    )
    # The children have a session of their own, and must not be left on the device.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        cases = supervisor.run()
    finally:
        signal.signal(signal.SIGTERM, handler)
    print(file=sys.stderr)
    report = reports.make_report(supervisor.facts, cases, options.clause, known)
    failed = [clause for clause, one in report["clauses"].items() if one["outcome"] == "fail"]
    # A full disk must not cost the table, nor a closed pipe the files.
    try:
        if options.report:
            files.save("conformance", options.report, f"{json.dumps(report, indent=1)}\n".encode())
        if options.junit:
            files.save("conformance", options.junit, reports.junit(report, cases))
    finally:
        _show_outcomes(report, cases, failed)
    return 1 if failed else 0
