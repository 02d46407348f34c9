"""Device memory of whole vLLM engines on models of real size, with hwsafe and without."""

from typing import NamedTuple

import pytest
import torch

from hwsafe.conformance.harness import MIB
from hwsafe.conformance.witness import used_bytes
from tests.engines.vllm_setups import KV_BYTES, PROMPTS, SETUPS

pytest.importorskip("vllm")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="vLLM's wheel needs a GPU")

SHAPES = {
    # Qwen3-8B.
    "qwen3": {
        "architectures": ["Qwen3ForCausalLM"],
        "num_hidden_layers": 36,
        "intermediate_size": 12_288,
        "num_key_value_heads": 8,
    },
    # Qwen3-Next-80B-A3B, which is the default, cut to one period of its layers.
    "qwen3_next": {"architectures": ["Qwen3NextForCausalLM"], "num_hidden_layers": 4},
}


class Life(NamedTuple):
    freed_mib: int
    left_mib: int
    answer: tuple[list[list[int]], int]


def live(engine, setup, model):
    """From start to exit, as the only engine on the device."""
    without_engine = used_bytes()
    engine("fix_kv_cache_size", KV_BYTES)
    engine("start", str(model), load_format="dummy", **setup.options())
    engine("draw_weights", 0.02)
    engine("generate", PROMPTS, 8)
    # Stock may still cache what it used for warming up, which hwsafe gave back at start-up.
    engine("empty_cache")
    awake = used_bytes()
    engine("sleep")
    asleep = used_bytes()
    engine("wake_up")
    answer = engine("generate", PROMPTS, 8)
    assert engine.exit_code() == 0
    return Life((awake - asleep) // MIB, (asleep - without_engine) // MIB, answer)


@pytest.fixture
def twins(setup, tmp_path):
    # The variable lets the driver send functions to an engine in a subprocess.
    engines = setup.launch_twins(tmp_path, VLLM_ALLOW_INSECURE_SERIALIZATION="1")
    yield engines
    for engine in engines:
        engine.exit_code()


@pytest.mark.parametrize("setup", SETUPS, ids="-".join)
def test_a_sleep_frees_as_much_as_stock(setup, twins, tmp_path):
    import transformers

    config = transformers.AutoConfig.for_model(setup.model, dtype="bfloat16", **SHAPES[setup.model])
    config.save_pretrained(tmp_path)
    ours, stock = (live(engine, setup, tmp_path) for engine in twins)
    print(f"MiB freed and left, with hwsafe: {ours[:2]}, and without: {stock[:2]}")
    assert ["is active in vllm" in engine.log.read_text() for engine in twins] == [True, False]
    assert ours.answer == stock.answer
    assert ours.left_mib <= stock.left_mib
    assert ours.freed_mib >= stock.freed_mib
