"""Correct programs give no finding, and the same results as without the sanitizer."""

import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import hwsafe
from examples import decode_loop
from tests.sanitizer.findings import finds

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
FAMILIES = {
    "llama": SIZES | HEADS,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 64},
    "mixtral": SIZES | HEADS | {"num_local_experts": 4},
    "mamba": SIZES,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_generate(family, device):
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    with hwsafe.safe_map("weights"), device:
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    prompts = torch.tensor([[0, 0, 5, 6], [3, 4, 5, 6]], device=device)

    def generate(**options):
        torch.manual_seed(0)
        return model.generate(
            prompts,
            attention_mask=prompts.ne(0).long(),
            max_new_tokens=3,
            pad_token_id=0,
            **options,
        ).tolist()

    searches = [{}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 2}]
    expected = [generate(**options) for options in searches]
    with hwsafe.sanitize():
        assert [generate(**options) for options in searches] == expected
        hwsafe.sleep()
        hwsafe.wake()
        with torch.inference_mode():
            assert generate() == expected[0]


def test_the_example_decode_loop(tmp_path, monkeypatch):
    transformers.LlamaConfig(**FAMILIES["llama"]).save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", ["decode_loop.py", str(tmp_path), "--random-weights"])
    with hwsafe.sanitize():
        assert decode_loop.main() == 0


def test_unusual_tensors_pass_through(device):
    with hwsafe.sanitize():
        ones = torch.ones(2, device=device)
        assert (ones.to_sparse() * 2).to_dense().tolist() == [2, 2]
        assert torch.ones(3, device="meta")[torch.ones(2, dtype=int, device="meta")].shape == (2,)
        assert (TwoTensor(ones, ones * 2) + 1).b.tolist() == [3, 3]
        with FakeTensorMode():
            assert torch.ones(3)[torch.ones(2, dtype=int)].shape == (2,)
        assert torch.nn.Parameter(ones).data.tolist() == [1, 1]
        assert torch.vmap(torch.sum)(ones[:, None]).tolist() == [1, 1]
        assert torch.add(ones, ones, out=ones.new_empty(0)).resize_(99)[:2].tolist() == [2, 2]
        assert ones[0].gather(0, torch.tensor(0, device=device)) == 1
        assert "1., 1." in repr(ones)


def test_a_compiled_function_is_watched_and_compiles_again_afterwards():
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def look_up(ids):
        return torch.ones(2).index_select(0, ids)

    with finds("id-out-of-range"):
        look_up(torch.tensor([2]))
    look_up(torch.tensor([1]))
    assert len(graphs) == 1
