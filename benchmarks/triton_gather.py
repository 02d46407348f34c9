"""A fused masked gather of the shape that engines write: a program for each id and column tile."""

import torch
import triton
import triton.language as tl


@triton.jit
def _kernel(table, ids, out, rows, width: tl.constexpr, tile: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    row = tl.load(ids + token).to(tl.int64)
    inside = columns < width
    values = tl.load(table + row * width + columns, inside & (row >= 0) & (row < rows), other=0)
    tl.store(out + token * width + columns, values, inside)


def gather(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    rows, width = table.shape
    out = table.new_empty((ids.shape[0], width))
    tile = min(1024, triton.next_power_of_2(width))
    _kernel[ids.shape[0], triton.cdiv(width, tile)](table, ids, out, rows, width, tile)
    return out
