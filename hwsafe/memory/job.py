"""One sleep or wake as the user sees it: its report, its progress, and Ctrl-C."""

import signal
import sys
import threading
import time
from contextlib import ExitStack
from types import FrameType
from typing import Any

from hwsafe.memory.reports import Report

_SHOW_AFTER_SECONDS = 1.0


class Job:
    """While it is entered, Ctrl-C takes effect only in `advance`, where a rollback is possible."""

    def __init__(self, report: Report, show_progress: bool) -> None:
        self.report = report
        self._may_show = show_progress and sys.stderr is not None and sys.stderr.isatty()
        self._started = time.monotonic()
        self._expected = self._done = 0
        self._cleanup = ExitStack()
        self._display: Any = None
        self._handler: Any = None
        self._interrupted = False

    def __enter__(self) -> "Job":
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is threading.main_thread() and callable(handler):
            self._handler = handler
            self._cleanup.callback(self._deliver)
            self._cleanup.callback(signal.signal, signal.SIGINT, handler)
            signal.signal(signal.SIGINT, self._put_off)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def expect(self, size: int) -> None:
        self._expected += size

    def advance(self, size: int = 0) -> None:
        self._done += size
        self._deliver()
        if self._may_show and size and time.monotonic() - self._started > _SHOW_AFTER_SECONDS:
            self._show()

    def _put_off(self, number: int, frame: FrameType | None) -> None:
        self._deliver()  # A second Ctrl-C means that the user will not wait.
        self._interrupted = True

    def _deliver(self) -> None:
        if self._interrupted:
            self._interrupted = False
            self._handler(signal.SIGINT, None)

    def _show(self) -> None:
        if self._display is None:
            from rich import console, progress  # Slow to import, and seldom needed.

            self._display = self._cleanup.enter_context(
                progress.Progress(
                    progress.TextColumn(f"hwsafe {self.report.call}"),
                    progress.BarColumn(),
                    progress.DownloadColumn(binary_units=True),
                    progress.TransferSpeedColumn(),
                    console=console.Console(stderr=True),
                    transient=True,
                    redirect_stdout=False,
                )
            )
            self._display.add_task("")
        (task,) = self._display.task_ids
        self._display.update(task, total=self._expected, completed=self._done)
