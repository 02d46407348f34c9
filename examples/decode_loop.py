"""A small batched decode loop that uses all five primitives: generate, sleep, wake, generate again.

    python examples/decode_loop.py HuggingFaceTB/SmolLM2-135M-Instruct
    python examples/decode_loop.py path/to/model --random-weights

transformers runs the layers. The loop owns what an engine owns: the KV cache, the batch and, on a
GPU, one captured graph that every step replays. Prompts are fed a token at a time.
"""

import argparse
import sys
from contextlib import nullcontext

import torch
import transformers
from torch import Tensor

import hwsafe
from hwsafe.conformance.witness import used_bytes

ROWS, MAX_LENGTH = 4, 64
PLACEHOLDER = -1
PROMPTS = ["The capital of France is", "One, two, three,", "Water boils at a temperature of about"]


class Cache:
    """MAX_LENGTH slots for each request, behind the one method that attention layers call."""

    def __init__(self, model: transformers.PreTrainedModel, buffers: hwsafe.DecodeBuffers) -> None:
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        width = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        shape = (config.num_hidden_layers, 2, ROWS, MAX_LENGTH, heads, width)
        self.slots = hwsafe.safe_map("kv_cache", on_sleep="discard").empty(shape, dtype=model.dtype)
        self.buffers = buffers

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: object) -> list[Tensor]:
        history = []
        for cached, new in zip(self.slots[layer], (keys, values), strict=True):
            # A pad row has slot -1, which plain indexing would wrap to another request's token.
            hwsafe.masked_put(cached.flatten(0, 1), self.buffers.slot_mapping, new[:, :, 0])
            history.append(
                hwsafe.masked_gather(cached, self.buffers.block_table[:, 0]).transpose(1, 2)
            )
        return history


class Engine:
    def __init__(self, model: transformers.PreTrainedModel) -> None:
        self.model, self.device = model, model.device
        layout = hwsafe.Layout.preset("vllm").derive(input_id=PLACEHOLDER, seq_len=1)
        self.buffers = hwsafe.DecodeBuffers.allocate(
            layout,
            max_reqs=ROWS,
            max_tokens=ROWS,
            max_blocks=1,
            block_size=MAX_LENGTH,
            capture_sizes=[ROWS],
        )
        self.cache = Cache(model, self.buffers)
        self.logits = torch.empty(ROWS, model.config.vocab_size, device=self.device)
        self.side = torch.cuda.Stream() if self.device.type == "cuda" else None
        self.run = self.forward
        if self.side is not None:
            hwsafe.dummy_decode_metadata(self.buffers, padded_reqs=ROWS)
            self.forward()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=hwsafe.safe_map("graphs").graph_pool()):
                self.forward()
            self.run = graph.replay

    def forward(self) -> None:
        buffers, embedding = self.buffers, self.model.get_input_embeddings()
        hidden = hwsafe.masked_gather(embedding.weight, buffers.input_ids[:, None])
        unseen = (
            torch.arange(MAX_LENGTH, device=self.device) >= buffers.seq_lens[:, None, None, None]
        )
        output = self.model(
            inputs_embeds=hidden,
            position_ids=buffers.positions[:, None],
            attention_mask=torch.where(unseen, -torch.inf, 0.0).to(hidden.dtype),
            past_key_values=self.cache,
        )
        self.logits.copy_(output.logits[:, 0])

    def sample(self, temperature: float, generator: torch.Generator) -> list[int]:
        # The noise is drawn on a side stream while the model runs, and read on this one.
        with torch.cuda.stream(self.side) if self.side else nullcontext():
            noise = torch.empty_like(self.logits).exponential_(generator=generator)
        hwsafe.stream_keepalive(noise, after=self.side)
        return (self.logits - temperature * noise.log()).argmax(-1).tolist()

    def generate(
        self, prompts: list[list[int]], new_tokens: int, temperature: float
    ) -> list[list[int]]:
        generator = torch.Generator(self.device).manual_seed(0)
        texts = [list(prompt) for prompt in prompts]
        for length in range(1, max(map(len, prompts)) + new_tokens):
            # Requests finish at different steps, so the batch shrinks while the graph does not.
            batch = [n for n, prompt in enumerate(prompts) if length < len(prompt) + new_tokens]
            hwsafe.pad_decode_metadata(
                self.buffers,
                seq_lens=[length] * len(batch),
                input_ids=[texts[request][length - 1] for request in batch],
                block_table=[[request] for request in batch],
            )
            self.run()
            for request, token in zip(batch, self.sample(temperature, generator), strict=False):
                if length == len(texts[request]):
                    texts[request].append(token)
        return texts


def load(name: str, random_weights: bool) -> transformers.PreTrainedModel:
    device, auto = hwsafe.backend().device, transformers.AutoModelForCausalLM
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    with hwsafe.safe_map("weights"):
        if not random_weights:
            return auto.from_pretrained(name, dtype=dtype).to(device)
        with device:
            return auto.from_config(
                transformers.AutoConfig.from_pretrained(name), dtype=dtype
            ).eval()


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a Llama-like model's name, or its folder")
    parser.add_argument("--random-weights", action="store_true", help="read only its config.json")
    parser.add_argument("--temperature", type=float, default=0.2)
    options = parser.parse_args()

    engine = Engine(load(options.model, options.random_weights))
    if options.random_weights:
        prompts, show = [list(range(1, 4 + 2 * n)) for n in range(len(PROMPTS))], str
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        prompts, show = tokenizer(PROMPTS).input_ids, lambda text: repr(tokenizer.decode(text))
    before = engine.generate(prompts, 12, options.temperature)
    print(*map(show, before), sep="\n")

    size, awake = sum(region.stats().size for region in hwsafe.regions()), used_bytes()
    print(hwsafe.sleep())
    print(f"memory in use fell by {(awake - used_bytes()) / size:.1%} of the regions' {size} bytes")
    print(hwsafe.wake())

    same = engine.generate(prompts, 12, options.temperature) == before
    print("the tokens are", "identical" if same else "DIFFERENT", "after the wake")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
