"""Real transformers models through a sleep."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import hwsafe

EXAMPLE = Path(__file__).parent.parent / "examples" / "decode_loop.py"


def run_example(*arguments):
    done = subprocess.run([sys.executable, EXAMPLE, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)
    assert "tokens are identical" in done.stdout
    percent, size = re.search(r"fell by ([\d.]+)% of the regions' (\d+)", done.stdout).groups()
    return done.stdout, float(percent), int(size)


@pytest.mark.skipif(hwsafe.backend().name != "host", reason="for the host; it downloads a model")
def test_the_example_with_a_pretrained_model():
    output, percent_freed, _ = run_example("HuggingFaceTB/SmolLM2-135M-Instruct", "--temperature=0")
    assert "France is Paris" in output
    assert "three, four, five" in output
    assert percent_freed >= 90


@pytest.mark.needs("graphs")
@pytest.mark.alone
def test_the_example_with_a_billion_parameters_and_a_graph(tmp_path):
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_key_value_heads": 8,
    }
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path)
    output, percent_freed, size = run_example(tmp_path, "--random-weights")
    assert "'graphs'" in output
    assert size > 2 * 10**9
    assert percent_freed >= 99


@torch.no_grad()
def test_recurrent_state_in_a_discarded_region(device, monkeypatch):
    config = transformers.Qwen3NextConfig(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=32,
        initializer_range=0.1,
    )
    with hwsafe.safe_map("weights"), device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, experts_implementation="eager"
        ).eval()
    warm = model(torch.tensor([[1]], device=device), use_cache=True).past_key_values
    recurrent = {
        n: layer for n, layer in enumerate(warm.layers) if hasattr(layer, "recurrent_states")
    }
    state = hwsafe.safe_map("state", on_sleep="discard")
    for layer in recurrent.values():
        for states in (layer.conv_states, layer.recurrent_states):
            states[0] = state.empty(states[0].shape, dtype=states[0].dtype)

    def generate():
        """Like an engine, it takes the state slots as it finds them."""
        cache, tokens, finite = transformers.DynamicCache(config=config), [5], True
        for number, layer in recurrent.items():
            cache.layers[number] = layer
        for _ in range(12):
            logits = model(torch.tensor([tokens[-1:]], device=device), past_key_values=cache).logits
            tokens.append(int(logits.argmax()))
            finite &= bool(logits.isfinite().all())
        return tokens, finite

    original, finite = generate()
    assert (len(recurrent), finite) == (3, True)
    assert generate()[0] != original  # The state that a request leaves behind does matter.

    hwsafe.sleep()
    with monkeypatch.context() as patch:
        patch.setenv("HWSAFE_SCRUB", "poison")
        hwsafe.wake()
    assert generate() == ([5] + [0] * 12, False)
    hwsafe.sleep()
    hwsafe.wake()
    assert generate() == (original, True)
