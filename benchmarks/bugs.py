"""Bugs that engines have shipped, as plain torch code with no stall, each with its fixes.

Every function takes the name of a fix, or None for the bug, and returns what it computed.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812

import hwsafe


class Gpu(NamedTuple):
    module: Any  # Such as torch.cuda.
    device: torch.device
    pinned: Callable[[Any], torch.Tensor]

    @classmethod
    def real(cls) -> "Gpu":
        device = hwsafe.backend().device
        return cls(getattr(torch, device.type), device, lambda v: torch.tensor(v).pin_memory())

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, device=self.device)


def _protect(gpu: Gpu, tensor: torch.Tensor, home: Any, fix: str | None) -> None:
    """Called on the stream that has just read `tensor`."""
    if fix == "hwsafe":
        hwsafe.stream_keepalive(tensor)
    elif fix == "record_stream":
        tensor.record_stream(gpu.module.current_stream())
    elif fix == "reverse wait":
        home.wait_stream(gpu.module.current_stream())


def sampling_noise(gpu: Gpu, fix: str | None) -> Any:
    """vllm-ascend#13394: noise from a side stream is recycled while the main one divides by it."""
    side, probabilities = gpu.module.Stream(), gpu.tensor([0.1, 0.7, 0.2, 0.0])
    with gpu.module.stream(side):
        noise = torch.ones(4, device=gpu.device)
    gpu.module.current_stream().wait_stream(side)
    token = (probabilities / noise).argmax()
    _protect(gpu, noise, side, fix)
    del noise
    with gpu.module.stream(side):
        torch.full((4,), -1.0, device=gpu.device)
    return token.item()


def handed_over_indices(gpu: Gpu, fix: str | None) -> Any:
    """TensorRT-LLM#15265: an event orders the streams, but the indices are never recorded."""
    first, second, table = gpu.module.Stream(), gpu.module.Stream(), gpu.tensor([5, 6, 7, 8])
    with gpu.module.stream(first):
        indices = torch.arange(4, device=gpu.device)
        ready = first.record_event()
    with gpu.module.stream(second):
        second.wait_event(ready)
        rows = table.index_select(0, indices)
        _protect(gpu, indices, first, fix)
    del indices
    with gpu.module.stream(first):
        torch.full((4,), 3, device=gpu.device)
    gpu.module.synchronize()
    return rows.tolist()


def expiring_ring(gpu: Gpu, fix: str | None) -> Any:
    """sglang#34076: a ring keeps each batch for two steps, however far the forward pass is."""
    scheduler, forward = gpu.module.current_stream(), gpu.module.Stream()
    table, ring, outputs = torch.arange(8, device=gpu.device), deque(maxlen=2), []
    for _ in range(4):
        ring.append(torch.arange(2, 6, 3, device=gpu.device))
        forward.wait_stream(scheduler)
        with gpu.module.stream(forward):
            outputs.append(table[ring[-1]])
            _protect(gpu, ring[-1], scheduler, fix)
    gpu.module.synchronize()
    return outputs[0].tolist()


def _two_uploads(gpu: Gpu, fix: str | None, steps: list[Any], write: Callable[..., None]) -> Any:
    host, outputs = gpu.pinned(steps[0]), []
    target = torch.empty(2, dtype=host.dtype, device=gpu.device)
    staging, uploaded = hwsafe.Staging(target), gpu.module.Event()
    for values in steps:
        if fix == "hwsafe":
            staging.upload(values)
        else:
            if fix == "event":
                uploaded.synchronize()
            write(host, values)
            target.copy_(host, non_blocking=True)
            uploaded.record()
        outputs.append(target.clone())
    return outputs[0].tolist()


def reused_sampling_buffer(gpu: Gpu, fix: str | None) -> Any:
    """vllm#25279: the next step's temperatures overwrite a pinned buffer in flight."""
    return _two_uploads(gpu, fix, [[0.5, 0.5], [2.0, 2.0]], lambda host, v: host.fill_(v[0]))


def second_plan(gpu: Gpu, fix: str | None) -> Any:
    """mini-sglang#103: a second attention plan overwrites the first, where torch cannot see."""
    return _two_uploads(gpu, fix, [[4, 4], [900, 1]], lambda host, v: np.copyto(host.numpy(), v))


def placeholder_id(gpu: Gpu, fix: str | None) -> Any:
    """ATOM#1571: an embedding is given the speculative placeholder -1."""
    table, ids = gpu.tensor([[1.0], [2.0], [3.0], [4.0]]), gpu.tensor([2, -1, 0])
    return (hwsafe.masked_gather(table, ids) if fix else F.embedding(ids, table)).tolist()


def repeats_disagree(gpu: Gpu, fix: str | None) -> Any:
    """ATOM#1560: the repeats come from the device, and output_size from the host."""
    values, repeats = gpu.tensor([10, 20]), gpu.tensor([2, 1])
    if fix:
        return hwsafe.masked_repeat(values, repeats, 5).tolist()
    return values.repeat_interleave(repeats, output_size=5).tolist()


def stale_recurrent_state(gpu: Gpu, fix: str | None) -> Any:
    """A wake that scrubs nothing, as in vLLM's sleep mode, under a gated recurrence."""
    region = hwsafe.safe_map("recurrent state", on_sleep="discard")
    try:
        states, slots = region.empty((8, 2)).zero_(), gpu.tensor([3])
        hwsafe.scrub_on_wake(region, "zero" if fix == "hwsafe" else "none")
        hwsafe.sleep(region)
        hwsafe.wake(region)
        if fix == "reset":
            states[slots] = 0
        return (states[slots] * 0.5 + 1).tolist()
    finally:
        region.close(force=True)


class Bug(NamedTuple):
    run: Callable[[Gpu, str | None], Any]
    kind: str
    fixes: tuple[str, ...]
    right: Any


_LIFETIME_FIXES = ("hwsafe", "record_stream", "reverse wait")
BUGS = {
    "sampling noise recycled": Bug(sampling_noise, "freed-in-use", _LIFETIME_FIXES, 1),
    "indices handed over": Bug(handed_over_indices, "freed-in-use", _LIFETIME_FIXES, [5, 6, 7, 8]),
    "two-step ring expires": Bug(expiring_ring, "freed-in-use", _LIFETIME_FIXES, [2, 5]),
    "pinned buffer rewritten": Bug(
        reused_sampling_buffer, "upload-overwritten", ("hwsafe", "event"), [0.5, 0.5]
    ),
    "second plan, through NumPy": Bug(
        second_plan, "upload-overwritten", ("hwsafe", "event"), [4, 4]
    ),
    "embedding of -1": Bug(placeholder_id, "id-out-of-range", ("hwsafe",), [[3], [0], [1]]),
    "repeats disagree": Bug(repeats_disagree, "repeats-mismatch", ("hwsafe",), [10, 10, 20, 0, 0]),
    "stale recurrent state": Bug(
        stale_recurrent_state, "unwritten-after-wake", ("hwsafe", "reset"), [[1, 1]]
    ),
}
