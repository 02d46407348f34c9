"""Runs a Python program under the sanitizer, and exits with 1 if it finds a bug."""

import argparse
import runpy
import sys
import traceback
from pathlib import Path

import hwsafe
from hwsafe.cli import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report there")
    parser.add_argument("--first", action="store_true", help="stop at the first finding")
    parser.add_argument("-m", dest="module", action="store_true", help="PROGRAM names a module")
    parser.add_argument("program", metavar="PROGRAM", help="a script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")


def run(options: argparse.Namespace) -> int:
    if not options.module and not Path(options.program).exists():
        raise hwsafe.ArgumentError(f"sanitize: there is no script {options.program!r}")
    # Settled first: the program may run for an hour, and may change the working directory.
    destination = options.json and options.json.resolve()
    if destination:
        files.require_writable("sanitize", destination)

    report, status = None, 1
    try:
        with hwsafe.sanitize(collect=not options.first) as report:
            status = _run_program(options)
    except hwsafe.SanitizerError:
        pass  # The report has it.
    finally:
        if report is not None:
            print(report, file=sys.stderr)
            if destination:
                files.save("sanitize", destination, report.to_json().encode())
    return status or int(bool(report and report.findings))


def _run_program(options: argparse.Namespace) -> int:
    """Runs it as `__main__` until its own code returns, and gives its exit status."""
    before = sys.argv, sys.path
    home = Path.cwd() if options.module else Path(options.program).resolve().parent
    sys.argv, sys.path = [options.program, *options.arguments], [str(home), *sys.path]
    try:
        if options.module:
            runpy.run_module(options.program, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(options.program, run_name="__main__")
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        sys.argv, sys.path = before
    return 0
