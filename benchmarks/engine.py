"""A whole vLLM engine with hwsafe and without, through `LLM.sleep` and `LLM.wake_up`.

The model has Llama-3-8B's shapes and bf16 weights, normal with deviation 0.02. The engine takes
three quarters of the device, keeps its KV cache as it does by default, and decodes with graphs.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks.timing import Row, row
from benchmarks.vllm_process import GRAPHS, STOCK, WITH_HWSAFE, VllmProcess
from hwsafe.conformance.witness import used_bytes

ENGINES = {"hwsafe": WITH_HWSAFE, "vllm": STOCK}
PROMPTS = [[number] * 16 for number in range(8)]
STEPS = 64


def _write_model(folder: Path) -> None:
    import transformers

    transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
    ).save_pretrained(folder)


@contextmanager
def _running(variables: Mapping[str, str], folder: Path) -> Iterator[VllmProcess]:
    engine = VllmProcess(variables, folder / "log")
    try:
        engine("start", str(folder), load_format="dummy", gpu_memory_utilization=0.75, **GRAPHS)
        yield engine
    finally:
        code = engine.exit_code()
    assert code == 0, engine.log.read_text()
    assert ("is active in vllm" in engine.log.read_text()) == (variables is WITH_HWSAFE)


def _measure(variables: Mapping[str, str], folder: Path) -> dict[str, float]:
    def timed(name: str, *arguments: object) -> float:
        started = time.perf_counter()
        engine(name, *arguments)
        return (time.perf_counter() - started) * 1e3

    def held_mib() -> float:
        return (used_bytes() - without_engine) / 2**20

    without_engine = used_bytes()
    launched = time.perf_counter()
    with _running(variables, folder) as engine:
        times = {"start-up, with imports": (time.perf_counter() - launched) * 1e3}
        engine("draw_weights", 0.02)
        before = engine("generate", PROMPTS, 8)
        awake = held_mib()
        times["first sleep"] = timed("sleep")
        asleep = held_mib()
        engine("wake_up")
        cycles = [(timed("sleep"), timed("wake_up")) for _ in range(3)]
        times["later sleep"], times["wake"] = map(statistics.median, zip(*cycles, strict=True))
        times["later sleep plus wake"] = statistics.median(map(sum, cycles))
        assert engine("generate", PROMPTS, 8) == before
        decodes = [timed("generate", PROMPTS, STEPS, None) for _ in range(3)]
        times[f"decoding {STEPS} tokens for {len(PROMPTS)} requests"] = statistics.median(decodes)
        engine("draw_weights", 0.02)
        times["later sleep, all weights changed"] = timed("sleep")
    return times | {"device memory awake, MiB": awake, "device memory asleep, MiB": asleep}


def beside_stock() -> Iterator[Row]:
    torch.cuda.empty_cache()
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in ENGINES}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_model(folder)
        with _running(WITH_HWSAFE, folder):  # Fills the caches of compiled code.
            pass
        # There and back, so that drift touches both alike.
        for name in [*ENGINES, *reversed(ENGINES)]:
            runs[name].append(_measure(ENGINES[name], folder))
            print(name, runs[name][-1], flush=True)
    for case in runs["hwsafe"][0]:
        means = {name: statistics.mean(run[case] for run in runs[name]) for name in runs}
        yield row(case, "MiB" if "MiB" in case else "ms", means)
