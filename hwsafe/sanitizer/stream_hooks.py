"""Hearing of the records, waits and polls that order a device's streams.

Torch's GPU trace would also hear those that C++ makes. But only some devices have it, it leaves
out polls, it cannot be turned off, and it loses any exception that frees a tensor as it unwinds.
"""

from collections.abc import Callable
from typing import Any

import torch

from hwsafe.sanitizer.accelerator import Accelerator
from hwsafe.sanitizer.ordering import Ordering
from hwsafe.sanitizer.patching import Hooks, followed_by, wrapped


def stream_hooks(accelerator: Accelerator, ordering: Ordering) -> Hooks:
    if accelerator.module is None:
        return

    def record(_: object, event: Any, stream: Any = None) -> None:
        if (handle := accelerator.handle(stream)) is not None:
            ordering.record(id(event), handle)

    def wait(_: object, event: Any, stream: Any = None) -> None:
        if (handle := accelerator.handle(stream)) is not None:
            ordering.wait(id(event), handle)

    def wait_stream(_: object, waiter: Any, stream: Any) -> None:
        record(None, waiter, stream)
        wait(None, waiter, waiter)

    # These two also follow `query`, since a poll that succeeds is as good as a wait.
    def event_done(done: bool | None, event: Any) -> None:
        if done is not False:
            ordering.wait(id(event))

    def stream_done(done: bool | None, stream: Any) -> None:
        if done is not False and (handle := accelerator.handle(stream)) is not None:
            ordering.synchronize(handle)

    def device_done(*_: object, **__: object) -> None:
        ordering.synchronize_all()

    notes: list[tuple[Any, str, Callable[..., object]]] = [
        (accelerator.module, "synchronize", device_done),
        (torch.accelerator, "synchronize", device_done),
        # Written in C, these do not call the methods of Event as a device's own streams do.
        (torch.Stream, "wait_stream", wait_stream),
        (torch.Stream, "wait_event", lambda _, stream, event: wait(None, event, stream)),
        (torch.Stream, "record_event", lambda made, stream, event=None: record(None, made, stream)),
    ]
    for owner in (torch, accelerator.module):
        notes += [
            (owner.Event, "record", record),
            (owner.Event, "wait", wait),
            (owner.Event, "synchronize", event_done),
            (owner.Event, "query", event_done),
            (owner.Stream, "synchronize", stream_done),
            (owner.Stream, "query", stream_done),
        ]
    for owner, name, note in notes:
        yield wrapped(owner, name, followed_by(note))
