"""hwsafe's sanitizer beside torch's: what each finds, and what each costs.

They run in child processes: torch's sanitizer cannot be turned off again, and a bug that is missed
may leave the device unusable.
"""

import gc
import itertools
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

import hwsafe
from benchmarks.bugs import BUGS, Gpu
from benchmarks.timing import Row, row, seconds
from hwsafe.conformance.witness import process_status

RUNS = 20
_TORCH = "torch.cuda._sanitizer"


def _in_processes(function: Callable[..., Any], jobs: list[tuple]) -> list[Any]:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, max_tasks_per_child=1) as pool:
        return list(pool.map(function, *zip(*jobs, strict=True)))


def _watching(tool: str) -> AbstractContextManager[Any]:
    if tool == _TORCH:
        from torch.cuda import _sanitizer

        return _sanitizer.cuda_sanitizer.dispatch
    return hwsafe.sanitize() if tool == "hwsafe" else nullcontext()


def _found_by_hwsafe(name: str) -> dict[str, int]:
    bug, gpu = BUGS[name], Gpu.real()

    def kinds(fix: str | None) -> set[str]:
        with hwsafe.sanitize(collect=True) as report, suppress(hwsafe.SanitizerError):
            bug.run(gpu, fix)
        torch.cuda.synchronize()
        return {finding.kind for finding in report.findings}

    return {
        "hwsafe": sum(kinds(None) == {bug.kind} for _ in range(RUNS)),
        "hwsafe, most for any fixed form": max(
            sum(bool(kinds(fix)) for _ in range(RUNS)) for fix in bug.fixes
        ),
    }


def _found_by_torch(name: str) -> dict[str, int]:
    from torch.cuda._sanitizer import CUDASanitizerErrors

    found = runs = 0
    with _watching(_TORCH), suppress(torch.AcceleratorError):  # After that nothing can run.
        while runs < RUNS:
            runs += 1
            try:
                BUGS[name].run(Gpu.real(), None)
            except CUDASanitizerErrors:
                found += 1
            torch.cuda.synchronize()
    return {_TORCH: found, "its runs, until the device faulted": runs}


def _found(name: str, tool: str) -> dict[str, int]:
    return _found_by_hwsafe(name) if tool == "hwsafe" else _found_by_torch(name)


def findings() -> Iterator[Row]:
    counts = _in_processes(_found, [(name, tool) for name in BUGS for tool in ("hwsafe", _TORCH)])
    for name, ours, theirs in zip(BUGS, counts[::2], counts[1::2], strict=True):
        yield row(name, f"runs with a finding, of {RUNS}", ours | theirs)


def _decode_loop(layers: int) -> Callable[[], object]:
    """Eight steps of the example's engine, without its graph, which would hide every operator."""
    import transformers

    from examples.decode_loop import Engine

    config = transformers.LlamaConfig(
        hidden_size=256, intermediate_size=512, num_hidden_layers=layers, num_attention_heads=4
    )
    with hwsafe.safe_map("weights"), hwsafe.backend().device:
        engine = Engine(transformers.AutoModelForCausalLM.from_config(config).eval())
    engine.run = engine.forward
    return lambda: engine.generate([[1], [2], [3]], 8, 0.2)


@torch.no_grad()
def _milliseconds_a_step(layers: int) -> dict[str, float]:
    loop, times = _decode_loop(layers), {}
    for tool in ("off", "hwsafe", "off, after use", _TORCH):
        with _watching(tool):
            times[tool] = statistics.median(seconds(loop) for _ in range(7)) / 8 * 1e3
    return times


def overhead() -> Iterator[Row]:
    (times,) = _in_processes(_milliseconds_a_step, [(8,)])
    yield row("decode step", "ms", times)
    added = {tool: times[tool] - times["off"] for tool in ("hwsafe", _TORCH)}
    yield row("of which the sanitizer", "ms", added)


def engine_step(gpu: Gpu) -> Callable[[], object]:
    """A small step with one of everything that the sanitizer remembers."""
    side, table = gpu.module.Stream(), torch.ones(8, 4, device=gpu.device)
    staging = hwsafe.Staging(gpu.tensor([0, 0]))

    def step() -> object:
        staging.tensor.copy_(gpu.pinned([1, 2]), non_blocking=True)
        with gpu.module.stream(side):
            noise = torch.rand(4, device=gpu.device)
        gpu.module.current_stream().wait_stream(side)
        torch.add(table[staging.tensor], noise)
        del noise
        side.wait_stream(gpu.module.current_stream())
        return staging.download().result()

    return step


def held_after(step: Callable[[], object], counts: list[int]) -> list[tuple[int, int]]:
    """Python's live allocations and the process's resident KiB, after so many steps in all."""
    held = []
    with hwsafe.sanitize():
        for done, count in itertools.pairwise([0, *counts]):
            for _ in range(count - done):
                step()
            gc.collect()
            sys._clear_type_cache()  # It keeps up to 4096 of the names that torch looks up.
            held.append((sys.getallocatedblocks(), process_status("VmRSS") // 1024))
    return held


def memory() -> Iterator[Row]:
    counts = [100, 1000, 5000, 10_000]
    series = zip(*held_after(engine_step(Gpu.real()), counts), strict=True)
    for case, values in zip(("Python's allocations", "resident KiB"), series, strict=True):
        yield row(case, "after so many steps", dict(zip(map(str, counts), values, strict=True)))
