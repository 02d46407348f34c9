"""masked_gather, masked_put and masked_repeat."""

import functools
import importlib.util
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

import hwsafe
from benchmarks.timing import Row, microseconds, replayed, row

VOCABULARY = 151_936
Gather = Callable[[Tensor], Tensor]


def torch_gather(table: Tensor, ids: Tensor) -> Tensor:
    safe = ids.clamp(0, table.shape[0] - 1)
    return functional.embedding(safe, table).masked_fill_((safe != ids).unsqueeze(-1), 0)


def torch_put(padded_table: Tensor, ids: Tensor, rows: Tensor) -> None:
    """Bad ids go to a spare last row. Unlike masked_put, duplicates may tear a row."""
    spare = padded_table.shape[0] - 1
    padded_table.index_copy_(0, torch.where((ids >= 0) & (ids < spare), ids, spare), rows)


def torch_repeat(rows: Tensor, repeats: Tensor, places: Tensor) -> Tensor:
    return torch_gather(
        rows, torch.searchsorted(repeats.clamp(min=0).cumsum(0), places, right=True)
    )


def _gathers(table: Tensor) -> dict[str, Gather]:
    calls: dict[str, Gather] = {
        "hwsafe": lambda ids: hwsafe.masked_gather(table, ids),
        "F.embedding": lambda ids: functional.embedding(ids, table),
        "torch ops": lambda ids: torch_gather(table, ids),
    }
    if table.is_cuda:
        from benchmarks import triton_gather

        calls["Triton"] = lambda ids: triton_gather.gather(table, ids)
    if table.is_cuda and importlib.util.find_spec("vllm"):
        from vllm._custom_ops import vocab_parallel_embedding

        count = len(table)
        calls["vLLM"] = lambda ids: vocab_parallel_embedding(ids, table, 0, count, 0, count, count)
    return calls


def _table(rows: int, row_bytes: int) -> Tensor:
    raw = torch.randint(0, 64, (rows, row_bytes), dtype=torch.uint8, device=hwsafe.backend().device)
    return raw if row_bytes % 2 else raw.view(torch.bfloat16)


def _batches(table: Tensor, count: int, dtype: torch.dtype = torch.int64) -> list[Tensor]:
    number = max(min(32, (1 << 30) // (count * table[0].nbytes)), 2)
    return list(torch.randint(len(table), (number, count), dtype=dtype, device=table.device))


def _in_graph(case: str, table: Tensor, batches: list[Tensor]) -> Row:
    calls = _gathers(table)
    wanted = table[batches[0].long()]
    assert all(torch.equal(call(batches[0]), wanted) for call in calls.values())
    sources = {id(ids): torch.empty_like(wanted) for ids in batches}
    calls["copy"] = lambda ids: sources[id(ids)].clone()
    return row(case, "us", replayed(calls, batches))


def gather() -> Iterator[Row]:
    """A 151936 x 4096 bf16 table, or an eighth of it on the host."""
    on_host = hwsafe.backend().device.type == "cpu"
    table = _table(VOCABULARY // 8 if on_host else VOCABULARY, 8192)
    for count in (8, 256, 4096, 32_768):
        batches = _batches(table, count)
        ids, out = batches[0], table.new_empty((count, table.shape[1]))
        calls = {name: functools.partial(call, ids) for name, call in _gathers(table).items()}
        calls["hwsafe, out="] = lambda ids=ids, out=out: hwsafe.masked_gather(table, ids, out=out)
        yield row(f"gather {count} ids, eager", "us", microseconds(calls))
        if not on_host:
            yield _in_graph(f"gather {count} ids, in a graph", table, batches)


def compiled() -> Iterator[Row]:
    table = _table(VOCABULARY // 8, 8192)
    for count, mode in ((8, torch.no_grad), (8, torch.enable_grad), (4096, torch.no_grad)):
        ids = _batches(table, count)[0]
        calls = {"hwsafe": lambda t, i: hwsafe.masked_gather(t, i), "torch ops": torch_gather}
        ready = {
            name: functools.partial(torch.compile(f, fullgraph=True), table, ids)
            for name, f in calls.items()
        }
        with mode():
            times = microseconds(ready)
        yield row(f"gather {count} ids, torch.compile, {mode.__name__}", "us", times)


def widths() -> Iterator[Row]:
    """Row widths from 1 byte to 64 KiB, with the two id types in turn."""
    sizes = (1, 6, 64, 250, 1001, 1536, 4100, 8194, 14_336, 65_535, 65_536)
    for turn, row_bytes in enumerate(sizes):
        on_host = hwsafe.backend().device.type == "cpu"
        table = _table(min(VOCABULARY * 8, (1 << (27 if on_host else 30)) // row_bytes), row_bytes)
        for count in (1, 300, 2048) if on_host else (1, 300, 2048, 32_768):
            dtype = torch.int32 if (turn + count) % 2 else torch.int64
            batches = _batches(table, count, dtype)
            case = f"gather {count} {str(dtype)[6:]} ids of {row_bytes} B"
            if on_host:
                calls = {
                    name: functools.partial(f, batches[0]) for name, f in _gathers(table).items()
                }
                yield row(f"{case}, eager", "us", microseconds(calls))
            else:
                yield _in_graph(f"{case}, in a graph", table, batches)
                torch.cuda.empty_cache()


def put_and_repeat() -> Iterator[Row]:
    padded = _table(65_537, 2048)
    table, device = padded[:-1], padded.device
    for count in (8, 256, 1024, 32_768):
        ids, rows = torch.randperm(len(table), device=device)[:count], _table(count, 2048)
        repeats, places = torch.full_like(ids, 2), torch.arange(2 * count, device=device)
        for name, calls in _put_and_repeat_calls(padded, ids, rows, repeats, places).items():
            yield row(f"{name} {count} rows of 2 KiB, eager", "us", microseconds(calls))
            if padded.is_cuda:
                in_graph = {peer: lambda _, call=call: call() for peer, call in calls.items()}
                yield row(
                    f"{name} {count} rows of 2 KiB, in a graph", "us", replayed(in_graph, range(8))
                )


def _put_and_repeat_calls(
    padded: Tensor, ids: Tensor, rows: Tensor, repeats: Tensor, places: Tensor
) -> dict[str, dict[str, Callable[[], object]]]:
    table, size = padded[:-1], len(places)
    return {
        "put": {
            "hwsafe": lambda: hwsafe.masked_put(table, ids, rows),
            "torch ops": lambda: torch_put(padded, ids, rows),
        },
        "repeat": {
            "hwsafe": lambda: hwsafe.masked_repeat(rows, repeats, size),
            "torch ops": lambda: torch_repeat(rows, repeats, places),
        },
    }
