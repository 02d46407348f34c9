"""Sleep and wake, with each allocator in a process of its own.

The workload is Llama-3-8B's weights in bf16, normal with deviation 0.02, which are offloaded, and
40 GiB of KV cache, which is discarded. The peers are measured where they are installed.
"""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

import hwsafe
from benchmarks.timing import Call, Row, row, seconds
from hwsafe.conformance.witness import process_status

LAYER = [(6144, 4096), (4096, 4096), (28_672, 4096), (4096, 14_336), (4096,), (4096,)]
LLAMA = LAYER * 32 + [(128_256, 4096)] * 2
# The shapes, the dtype, and GiB of KV cache.
MODELS = {
    "8B": (LLAMA, torch.bfloat16, 40),
    "1 GB": (LAYER * 2 + [(15_600, 4096)], torch.bfloat16, 0),
    "60 GB": (LAYER * 133 + LLAMA[-2:], torch.bfloat16, 0),
    "fp8, 8 GB": (LLAMA, torch.float8_e4m3fn, 0),
    "20,000 tensors, 1 GB": ([(25_000,)] * 20_000, torch.bfloat16, 0),
}


class Allocator(NamedTuple):
    region: Callable[[str], AbstractContextManager[object]]
    sleep: Call
    wake: Call


def _hwsafe(offload: bool) -> Allocator:
    def region(tag: str) -> hwsafe.Region:
        return hwsafe.safe_map(
            tag, on_sleep="offload" if offload and tag == "weights" else "discard"
        )

    return Allocator(region, hwsafe.sleep, hwsafe.wake)


def _vllm(offload: bool) -> Allocator:
    from vllm.device_allocator.cumem import CuMemAllocator

    peer = CuMemAllocator.get_instance()
    return Allocator(peer.use_memory_pool, lambda: peer.sleep(("weights",) * offload), peer.wake_up)


def _torch_memory_saver(offload: bool) -> Allocator:
    from torch_memory_saver import torch_memory_saver as peer

    peer.hook_mode, peer.retain_cpu_backup = "torch", True
    return Allocator(
        lambda tag: peer.region(tag, enable_cpu_backup=offload and tag == "weights"),
        peer.pause,
        peer.resume,
    )


ALLOCATORS = {"hwsafe": _hwsafe, "vllm": _vllm, "torch_memory_saver": _torch_memory_saver}


# torch_memory_saver ends the process if its memory is freed outside a region, so nothing ever is.
_kept: list[object] = []


def _measure(name: str, model: str, offload: bool) -> dict[str, float]:
    torch.zeros(1, device="cuda")
    allocator, (shapes, dtype, cache_gib) = ALLOCATORS[name](offload), MODELS[model]
    with allocator.region("weights"):
        weights = [torch.empty(shape, dtype=dtype, device="cuda") for shape in shapes]
    with allocator.region("kv_cache"):
        cache = [torch.ones(cache_gib << 25, dtype=torch.uint8, device="cuda") for _ in range(32)]

    _kept.extend((weights, cache))

    def train() -> None:
        for one in weights:
            one.normal_(0, 0.02) if dtype.itemsize == 2 else one.copy_(
                torch.randn(one.shape, device="cuda")
            )

    def scramble() -> None:
        for one in weights:
            one.view(torch.uint8).random_()

    def digest() -> torch.Tensor:
        return torch.stack([one.view(torch.int64).sum() for one in weights])

    def cycles(change: Call, count: int = 3) -> tuple[float, ...]:
        times = []
        for _ in range(count):
            change()
            before = digest()
            times.append((seconds(allocator.sleep) * 1e3, seconds(allocator.wake) * 1e3))
            assert not offload or torch.equal(digest(), before)
        return tuple(map(statistics.median, zip(*times, strict=True)))

    if not offload:
        return {"everything discarded, sleep plus wake": sum(cycles(lambda: None, 5))}
    train()
    resident = process_status("VmRSS")
    results = {"first sleep": cycles(lambda: None, 1)[0]}
    held = process_status("VmRSS") - resident
    results["later sleep, unchanged"], results["wake"] = unchanged = cycles(lambda: None, 5)
    results["later sleep, all changed"] = cycles(train, 3 if model == "8B" else 1)[0]
    if model == "8B":
        results["sleep plus wake, unchanged"] = sum(unchanged)
        results["host memory, % of the weights"] = 100 * held / sum(one.nbytes for one in weights)
        results["incompressible sleep"], results["incompressible wake"] = cycles(scramble)
    return results


def _in_child(name: str, model: str, offload: bool) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.sleep", name, model, "offload" * offload]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return next(json.loads(line) for line in output.splitlines() if line.startswith('{"'))


def beside_peers() -> Iterator[Row]:
    torch.cuda.empty_cache()
    names = [name for name in ALLOCATORS if importlib.util.find_spec(name)]
    results = {name: _in_child(name, "8B", True) | _in_child(name, "8B", False) for name in names}
    for case in results["hwsafe"]:
        yield row(case, "%" if "%" in case else "ms", {name: results[name][case] for name in names})


def scaling() -> Iterator[Row]:
    torch.cuda.empty_cache()
    for model in list(MODELS)[1:]:
        yield row(model, "ms", _in_child("hwsafe", model, True))


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], sys.argv[2], bool(sys.argv[3]))), flush=True)
    os._exit(0)
