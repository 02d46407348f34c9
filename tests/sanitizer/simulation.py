"""Streams for the CPU. They run everything at once, so only the sanitizer can tell a race."""

import functools
import itertools
from contextlib import contextmanager

import numpy as np
import torch

from hwsafe.sanitizer.accelerator import Accelerator


class Stream(torch.Stream):
    def __new__(cls, number=None):
        number = next(Simulation.numbers) if number is None else number
        return super().__new__(cls, stream_id=number, device_index=0, device_type=0)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def wait_event(self, event):
        event.wait(self)

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def synchronize(self):
        """Its work is always done."""

    def query(self):
        return True


class Event:
    def record(self, stream=None):
        """Only the call matters."""

    def wait(self, stream=None):
        """Only the call matters."""

    def synchronize(self):
        """Only the call matters."""

    def query(self):
        return True


class Simulation:
    """Stands for `torch.cuda`. Tensors are on its device, except those that NumPy owns."""

    Stream, Event = Stream, Event
    numbers = itertools.count(1)

    def __init__(self):
        self._current = Stream(0)

    def current_stream(self):
        return self._current

    @contextmanager
    def stream(self, stream):
        before, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = before

    def synchronize(self):
        """Its work is always done."""

    def pinned(self, values):
        return torch.from_numpy(np.array(values))


class SimulatedAccelerator(Accelerator):
    def __init__(self, simulation):
        super().__init__()
        self.module, self.device_type = simulation, "cpu"
        _allow_record_stream()

    def device_of(self, tensor):
        return None if self.is_pinned(tensor) else 0

    def is_pinned(self, tensor):
        return not tensor.untyped_storage().resizable()

    def current_stream(self, device):
        return self.handle(None)

    def handle(self, stream):
        return (stream or self.module.current_stream()).stream_id


@functools.cache
def _allow_record_stream():
    library = torch.library.Library("aten", "IMPL")
    library.impl("record_stream", lambda tensor, stream: None, "CPU")
    return library
