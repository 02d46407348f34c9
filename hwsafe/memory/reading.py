"""Reading a tensor from the backup of a sleeping region."""

import torch
from torch import Tensor

from hwsafe import host_memory
from hwsafe.errors import AsleepError
from hwsafe.memory import spans
from hwsafe.memory.tags import Tag


def read_asleep(tag: Tag, tensor: Tensor) -> Tensor:
    arena = tag.arenas[tensor.device]
    base = tensor.untyped_storage().data_ptr()
    extent = spans.extent_of(tensor) + base
    whole = spans.covers(arena.kept, extent)
    if arena.backup is None or not (
        whole or spans.covers(arena.kept, spans.runs_of("read", tensor) + base)
    ):
        raise AsleepError(
            f"read: region {tag.name!r} is asleep and did not back this tensor up; "
            f"preserve it before the sleep"
        )
    raw = host_memory.unrouted_bytes(spans.total(extent))
    arena.backup.read(int(extent[0, 0]), raw.numpy())
    values = raw.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
    if tensor.is_conj():
        values = values.conj().resolve_conj()
    return torch.neg(values) if tensor.is_neg() else values.contiguous()
