"""Timing several ways of doing one thing, in turns, so that drift touches them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import hwsafe

Call = Callable[[], object]
Row = dict[str, Any]


def seconds(call: Call, repeats: int = 1) -> float:
    backend = hwsafe.backend()
    backend.synchronize(backend.device)
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    backend.synchronize(backend.device)
    return (time.perf_counter() - started) / repeats


def microseconds(
    calls: Mapping[str, Call], rounds: int = 7, budget: float = 0.004
) -> dict[str, float]:
    """The median time of each call. A round repeats one call for about `budget` seconds."""
    repeats = {}
    for name, call in calls.items():
        seconds(call, 3)
        repeats[name] = max(int(budget / seconds(call, 5)), 3)
    samples = [
        {name: seconds(call, repeats[name]) for name, call in calls.items()} for _ in range(rounds)
    ]
    return {name: statistics.median(sample[name] for sample in samples) * 1e6 for name in calls}


def replayed(
    calls: Mapping[str, Callable[[Any], object]], inputs: Sequence[Any]
) -> dict[str, float]:
    """Microseconds a call inside a graph that makes it once for each of `inputs`."""
    replays = {}
    for name, call in calls.items():
        call(inputs[0])
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            graph.capture_begin()
            # Outputs are kept, so that each call writes to memory of its own and not to cache.
            outputs = [call(one) for one in inputs]
            graph.capture_end()
        del outputs
        replays[name] = graph.replay
    return {name: each / len(inputs) for name, each in microseconds(replays).items()}


def row(case: str, unit: str, times: Mapping[str, float]) -> Row:
    print(
        f"{case}: " + ", ".join(f"{name} {value:.2f}" for name, value in times.items()), flush=True
    )
    return {"case": case, "unit": unit, "times": {name: round(t, 3) for name, t in times.items()}}
