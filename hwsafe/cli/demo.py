"""Play four bugs of inference engines on this device, unprotected and then protected."""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor

import hwsafe
from hwsafe.cli.tables import print_table
from hwsafe.conformance.harness import on_device, stall, torch_module


class Play(NamedTuple):
    bug: str
    unprotected: str
    protected: str
    fixed: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _stale_state() -> Play:
    def token(state: Tensor) -> str:
        logits = 0.9 * state.cpu()[:4] + torch.tensor([0.1, 0.2, 0.9, 0.3])
        return f"{'NaN logits, ' if logits.isnan().any() else ''}token {int(logits.argmax())}"

    region = hwsafe.safe_map("hwsafe demo", on_sleep="discard")
    state = region.empty(1 << 20, dtype=torch.float32)
    garbage = torch.full(state.shape, torch.nan)

    def wake_with(policy: str) -> None:
        state.copy_(garbage)
        hwsafe.scrub_on_wake(region, policy)
        hwsafe.sleep(region)
        hwsafe.wake(region)

    wake_with("none")
    note = ""
    if not state.cpu().any():
        state.copy_(garbage)
        note = "\n(this driver gave clean pages, so the demo dirtied them itself)"
    unprotected = token(state) + note
    wake_with("zero")
    protected = token(state)
    region.close()
    return Play(
        "Recurrent state after wake\nsafe_map, scrub_on_wake",
        unprotected,
        protected,
        protected == "token 2",
    )


def _recycled_noise() -> Play:
    bug = "Sampling noise from a side stream\nstream_keepalive"
    if "streams" not in hwsafe.backend().capabilities:
        return Play(bug, "cannot occur: this device has no streams", "nothing to protect", True)
    module, probabilities = torch_module(), torch.tensor([0.1, 0.7, 0.2, 0.0])
    ones, junk, side = on_device([1.0] * 4), on_device([-1.0] * 4), torch_module().Stream()

    def sample(protect: bool) -> int:
        seen = torch.empty_like(ones)
        with module.stream(side):
            noise = torch.empty_like(ones).copy_(ones, non_blocking=True)
        if protect:
            hwsafe.stream_keepalive(noise, after=side)
        else:
            module.current_stream().wait_stream(side)
        stall(20)
        seen.copy_(noise, non_blocking=True)
        del noise
        with module.stream(side):
            torch.empty_like(ones).copy_(junk, non_blocking=True)
        side.synchronize()
        return int((probabilities / seen.cpu()).argmax())

    trials = 10
    wrong = [sum(sample(protect) != 1 for _ in range(trials)) for protect in (False, True)]
    unprotected, protected = (
        f"masked token picked in {count} of {trials} trials" for count in wrong
    )
    return Play(bug, f"{unprotected}\n(the demo stalls the reader)", protected, wrong[1] == 0)


def _placeholder_id() -> Play:
    table, ids = torch.tensor([[1, 1], [2, 2], [3, 3], [4, 4]]), torch.tensor([2, -1, 0])
    # On an accelerator, an unmasked lookup may fault and take the process with it.
    note = "" if hwsafe.backend().name == "host" else "\n(played on the CPU, where it cannot fault)"
    rows = hwsafe.masked_gather(on_device(table), on_device(ids)).cpu().tolist()
    return Play(
        f"Placeholder among the ids {ids.tolist()}\nmasked_gather",
        f"{table[ids].tolist()}: another token's row{note}",
        str(rows),
        rows == [[3, 3], [0, 0], [1, 1]],
    )


def _stale_tail() -> Play:
    def outcome(meta: hwsafe.DecodeMetadata) -> tuple[str, bool]:
        ends, lengths = meta.query_start_loc.cpu()[1:].tolist(), meta.seq_lens.cpu().tolist()
        values = f"query ends {ends}, lengths {lengths}"
        try:
            hwsafe.check_decode_metadata(meta)
        except hwsafe.MetadataError:
            return f"{values}: invalid", False
        return f"{values}: valid", True

    buffers = hwsafe.DecodeBuffers.allocate("vllm-ascend", max_reqs=4, max_tokens=10)
    hwsafe.pad_decode_metadata(buffers, seq_lens=[48, 38, 68, 48], query_lens=2)
    buffers.seq_lens[:3].copy_(torch.tensor([50, 40, 70], dtype=torch.int32))
    unprotected, _ = outcome(
        hwsafe.view_decode_metadata(buffers, num_reqs=3, num_tokens=6, padded_tokens=10)
    )
    protected, fixed = outcome(
        hwsafe.pad_decode_metadata(buffers, num_reqs=3, num_tokens=6, padded_tokens=10)
    )
    return Play(
        "Three requests after four, in a graph of 10 tokens\npad_decode_metadata",
        unprotected,
        protected,
        fixed,
    )


def run(options: argparse.Namespace) -> int:
    backend = hwsafe.backend()
    plays = [play() for play in (_stale_state, _recycled_noise, _placeholder_id, _stale_tail)]
    rows = [
        (play.bug + "\n", play.unprotected, play.protected + "\nSTILL WRONG" * (not play.fixed))
        for play in plays
    ]
    print_table(
        f"Observed on the {backend.name} backend", ("Bug", "Unprotected", "Protected"), rows
    )
    return 0 if all(play.fixed for play in plays) else 1
