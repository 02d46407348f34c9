"""Running the cases in child processes, so that one that faults or hangs fails alone."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hwsafe.errors import BackendError

_HERE = Path(__file__).parent
# Importing torch and collecting the cases is not counted against a short limit.
_START_SECONDS = 300


@dataclass
class Case:
    name: str
    clause: str
    alone: bool
    outcome: str | None = None  # "pass", "fail", "unsupported" or "not provoked".
    detail: str = ""
    seconds: float = 0.0
    notes: dict[str, str] = field(default_factory=dict)


@dataclass
class Supervisor:
    variables: Mapping[str, str]
    clauses: Sequence[str] = ()
    seconds: float = 600
    jobs: int = 1
    on_done: Callable[[Case], None] = lambda case: None
    cases: dict[str, Case] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    _stopping: bool = False

    def run(self) -> list[Case]:
        self._work(None if self.jobs == 1 else [])
        shared = [name for name, case in self.cases.items() if not case.alone]
        with ThreadPoolExecutor(self.jobs) as pool:
            try:
                list(pool.map(self._finish, [shared[job :: self.jobs] for job in range(self.jobs)]))
            except BaseException:
                self._stopping = True
                raise
        self._finish(list(self.cases))
        return list(self.cases.values())

    def _finish(self, names: Sequence[str]) -> None:
        while left := [name for name in names if self.cases[name].outcome is None]:
            self._work(left)

    def _work(self, names: Sequence[str] | None) -> None:
        """One child, for these cases or all. It ends early if a case takes it down."""
        with tempfile.TemporaryDirectory() as folder:
            orders, events, log = (Path(folder, name) for name in ("orders", "events", "log"))
            orders.write_text(json.dumps({"clauses": self.clauses, "names": names}))
            events.touch()
            with log.open("wb") as output:
                child = self._start(folder, output)
            running = finished = None
            try:
                for event in self._follow(child, events):
                    running = self._note(event)
                    finished = event["name"] if "outcome" in event else finished
                ending = f"ended with {_ending(child.returncode)}"
            except TimeoutError:
                ending = f"did not end within {self.seconds} seconds"
            finally:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)
                    child.wait()
            detail = f"the process {ending}\n{log.read_text(errors='replace')[-4000:]}"
        # A crash between cases or at exit counts against the last one.
        if running := running or (finished if child.returncode < 0 else None):
            self._note({"name": running, "outcome": "fail", "detail": detail})
        elif not self.cases or (names and not finished):
            raise BackendError(self.facts.get("error") or f"no case could be run: {detail}")

    def _start(self, folder: str, output: Any) -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
        command += ["-c", os.devnull, "--rootdir", str(_HERE / "cases"), "-p", "no:cacheprovider"]
        command += ["-p", "hwsafe.conformance.plugin", "-p", "hwsafe.conformance.worker"]
        variables = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
            "PYTEST_ADDOPTS": "",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            **self.variables,
        }
        return subprocess.Popen(
            [*command, str(_HERE / "cases")],
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def _follow(self, child: "subprocess.Popen[bytes]", path: Path) -> Iterator[dict[str, Any]]:
        deadline, unread = time.monotonic() + max(self.seconds, _START_SECONDS), b""
        with path.open("rb") as file:
            while True:
                ended = child.poll() is not None
                *lines, unread = (unread + file.read()).split(b"\n")
                yield from map(json.loads, lines)
                if ended:
                    return
                if self._stopping:
                    raise KeyboardInterrupt
                if lines:
                    deadline = time.monotonic() + self.seconds
                elif time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(0.05)

    def _note(self, event: dict[str, Any]) -> str | None:
        """Returns the case that is now running, if any."""
        if "facts" in event:
            self.facts = event["facts"]
            for name, clause, alone in event["cases"]:
                self.cases.setdefault(name, Case(name, clause, alone))
            return None
        if "outcome" not in event:
            return str(event["name"])
        vars(case := self.cases[event["name"]]).update(event)
        self.on_done(case)
        return None


def _ending(code: int) -> str:
    return f"exit code {code}" if code >= 0 else str(signal.strsignal(-code)).lower()
