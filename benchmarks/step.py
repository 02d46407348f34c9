"""pad_decode_metadata, stream_keepalive and Staging."""

from collections.abc import Iterator

import numpy as np
import torch

import hwsafe
from benchmarks.timing import Row, microseconds, replayed, row

WIDTH, BLOCK = 64, 16


def _padding(reqs: int) -> Iterator[Row]:
    padded = reqs + max(reqs // 4, 1)
    device = hwsafe.backend().device
    shapes = {
        "query_start_loc": (padded + 1,),
        "seq_lens": (padded,),
        "block_table": (padded, WIDTH),
    }
    fields = {
        name: torch.zeros(shape, dtype=torch.int32, device=device) for name, shape in shapes.items()
    }
    fields |= {
        name: torch.zeros(padded, dtype=torch.int64, device=device)
        for name in ("slot_mapping", "positions")
    }
    offsets, lengths, table, slots, positions = fields.values()
    buffers = hwsafe.DecodeBuffers("vllm", block_size=BLOCK, **fields)

    def fills() -> None:
        offsets[reqs + 1 :].fill_(reqs)
        lengths[reqs:].fill_(0)
        table[reqs:].fill_(0)
        slots[reqs:].fill_(-1)
        positions[reqs:].fill_(0)

    def in_place() -> None:
        hwsafe.pad_decode_metadata(
            buffers, num_reqs=reqs, num_tokens=reqs, padded_reqs=padded, padded_tokens=padded
        )

    yield row(
        f"pad {reqs} requests in place, eager",
        "us",
        microseconds({"hwsafe": in_place, "torch ops": fills}),
    )
    if device.type == "cuda":
        calls = {"hwsafe": lambda _: in_place(), "torch ops": lambda _: fills()}
        yield row(f"pad {reqs} requests in place, in a graph", "us", replayed(calls, range(16)))

    generator = np.random.default_rng(0)
    seq_lens = generator.integers(1, WIDTH * BLOCK, reqs).tolist()
    blocks = generator.integers(1, 9999, (reqs, WIDTH), dtype=np.int32)
    # The peer's values are ready in pinned memory: deriving them is not counted against it.
    pinned = [one.cpu().pin_memory() if one.is_cuda else one.clone() for one in fields.values()]
    counts = (reqs + 1, reqs, reqs, reqs, reqs)

    def uploads() -> None:
        for target, source, count in zip(fields.values(), pinned, counts, strict=True):
            target[:count].copy_(source[:count], non_blocking=True)
        fills()

    def from_host() -> None:
        hwsafe.pad_decode_metadata(
            buffers, seq_lens=seq_lens, block_table=blocks, padded_tokens=padded
        )

    yield row(
        f"pad {reqs} requests from the host",
        "us",
        microseconds({"hwsafe": from_host, "torch ops": uploads}),
    )


def padding() -> Iterator[Row]:
    """Five fields, with a block table 64 wide, padded by a quarter."""
    for reqs in (1, 200, 4096):
        yield from _padding(reqs)


def streams() -> Iterator[Row]:
    side, tensor = torch.cuda.Stream(), torch.zeros(256, dtype=torch.int32, device="cuda")

    def by_hand() -> None:
        torch.cuda.current_stream().wait_stream(side)
        tensor.record_stream(torch.cuda.current_stream())

    calls = {"hwsafe": lambda: hwsafe.stream_keepalive(tensor, after=side), "torch ops": by_hand}
    yield row("stream_keepalive with after=", "us", microseconds(calls))

    staging, as_list, as_array = (
        hwsafe.Staging(tensor),
        list(range(256)),
        np.arange(256, dtype=np.int32),
    )
    for kind, values, pin in (
        ("list", as_list, lambda: torch.tensor(as_list, dtype=torch.int32, pin_memory=True)),
        ("array", as_array, lambda: torch.from_numpy(as_array).pin_memory()),
    ):
        calls = {
            "hwsafe": lambda values=values: staging.upload(values),
            "torch ops": lambda pin=pin: tensor.copy_(pin(), non_blocking=True),
        }
        yield row(f"Staging.upload of 256 values, {kind}", "us", microseconds(calls))
