"""The little that the sanitizer asks of a device."""

from typing import Any

import torch
from torch import Tensor

from hwsafe import backends


class Accelerator:
    """The selected backend. On the host it has no `module`, and no tensor is on it."""

    def __init__(self) -> None:
        backend: Any = backends.backend()
        self._backend = backend
        self.device_type: str = backend.device_type
        self.module: Any = backend.torch_module if "streams" in backend.capabilities else None

    def device_of(self, tensor: Tensor) -> int | None:
        if tensor.is_cpu or self.module is None or tensor.device.type != self.device_type:
            return None
        return tensor.get_device()

    def is_pinned(self, tensor: Tensor) -> bool:
        return tensor.is_pinned()

    def is_capturing(self) -> bool:
        return bool(self._backend.is_capturing())

    def current_stream(self, device: int) -> int:
        return int(self._backend.current_stream_handle(device))

    def handle(self, stream: torch.Stream | None) -> int | None:
        """Of `stream`, or of the current one. None if it belongs to another kind of device."""
        stream = stream or self.module.current_stream()
        if stream.device.type != self.device_type:
            return None
        return int(self._backend.stream_handle(stream))
