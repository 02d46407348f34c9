"""All or nothing, for one process and for a group of them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist

from hwsafe.errors import ArgumentTypeError, GroupError, OutOfMemoryError


@contextmanager
def all_or_nothing(call: str, group: Any) -> Iterator[ExitStack]:
    """Yields a stack of undo steps, which run if the block fails on this rank or on another."""
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise ArgumentTypeError(
            f"{call}: group must be a process group, not {type(group).__name__}"
        )
    with ExitStack() as undo:
        try:
            yield undo
        except BaseException as error:
            try:
                undo.close()  # First, because the vote may need the memory that this frees.
            finally:
                _vote(group, error)
            raise
        for rank, failure in enumerate(_vote(group, None)):
            if failure is not None:
                text, sizes = failure
                message = f"{call}: no rank has changed, because rank {rank} failed: {text}"
                raise GroupError(message) if sizes is None else OutOfMemoryError(message, *sizes)
        undo.pop_all()


def _vote(group: Any, error: BaseException | None) -> list[Any]:
    if group is None:
        return []
    sizes = (error.needed, error.free) if isinstance(error, OutOfMemoryError) else None
    own = None if error is None else (f"{type(error).__name__}: {error}", sizes)
    votes: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(votes, own, group)
    return votes
