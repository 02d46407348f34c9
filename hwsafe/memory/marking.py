"""`scrub_on_wake` and `preserve`."""

from collections.abc import Callable
from contextlib import ExitStack

import torch

from hwsafe.config.schema import SCRUB_BYTES
from hwsafe.containers import tensors_in
from hwsafe.errors import ArgumentError, ArgumentTypeError, choose
from hwsafe.fills import fill_pattern
from hwsafe.memory import gate, marks, spans, tags
from hwsafe.memory.marks import Fate
from hwsafe.memory.region import Region


def _tensors(call: str, holder: object, *, attributes: bool) -> list[torch.Tensor]:
    found = tensors_in(call, holder, attributes=attributes)
    if isinstance(holder, list | tuple | set) and any(
        isinstance(one, Region) or (isinstance(one, str) and not found) for one in holder
    ):
        raise ArgumentTypeError(f"{call}: a container must hold tensors, not regions or tags")
    return found


def _mark(call: str, tensors: list[torch.Tensor], fate_of: Callable[[torch.dtype], Fate]) -> None:
    homes: dict[tags.Tag, None] = {}
    checked = []
    for tensor in tensors:
        if not tensor.numel():
            continue
        if (home := tags.tag_of(tensor)) is None:
            raise ArgumentError(
                f"{call}: a tensor of shape {tuple(tensor.shape)} on {tensor.device} is in no "
                f"region; make it inside safe_map, or adopt it"
            )
        if not (tensor.is_cpu or tensor.untyped_storage().resizable()):
            raise ArgumentError(
                f"{call}: a tensor only borrows its memory, as after DLPack, so the choice would "
                f"lapse too soon; name the tensor that owns it"
            )
        homes[home] = None
        checked.append((tensor, spans.runs_of(call, tensor), fate_of(tensor.dtype)))
    with ExitStack() as held:
        for home in homes:
            held.enter_context(gate.using(home))
            if checked[0][2].keep:  # What a sleeping region has dropped cannot be kept.
                home.require_awake(call)
        for entry in checked:
            marks.mark(*entry)


def scrub_on_wake(
    target: object, policy: str | None = None, *, fill: complex | None = None
) -> None:
    """Chooses what memory that is not backed up holds after `wake`.

    `policy` is "zero", "poison" (all bits set) or "none"; without one, the configuration decides.
    Given a Region or its tag, this sets the policy of the whole region and never drops offloaded
    data. Given a tensor, a module or a container of tensors, exactly their elements are no longer
    backed up, and wake as `policy` or as the value `fill`, until their memory is freed.

    This call only records the choice: it uses no stream, waits only for a sleep or wake that is
    under way, and is legal in graph capture. An error changes nothing.
    """
    call = "scrub_on_wake"
    if policy is not None:
        policy = choose(call, "policy", policy, tuple(SCRUB_BYTES))
    if isinstance(target, Region | str):
        if fill is not None:
            raise ArgumentError(f"{call}: a region has no dtype for fill; give its tensors instead")
        (tag,) = tags.select(call, [target])
        tag.scrub = policy
    elif fill is None:
        _mark(call, _tensors(call, target, attributes=False), lambda _: Fate(policy=policy))
    elif policy is None:
        _mark(
            call,
            _tensors(call, target, attributes=False),
            lambda dtype: Fate(pattern=fill_pattern(call, fill, dtype)),
        )
    else:
        raise ArgumentError(f"{call}: give a policy or a fill, not both")


def preserve(*tensors: object) -> None:
    """Backs up exactly the elements of these tensors or modules, even in a discarded region.

    This lasts until their memory is freed, or a later `scrub_on_wake` names the same elements.
    Streams, blocking, capture and errors are as for `scrub_on_wake`.
    """
    _mark(
        "preserve",
        [t for one in tensors for t in _tensors("preserve", one, attributes=True)],
        lambda _: marks.KEEP,
    )
