"""Hearing of what reads or writes a tensor without an operator: hwsafe's native calls, `tolist`.

They are wrapped from outside, so that the primitives carry no test for the sanitizer.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook

from hwsafe.decode import DecodeMetadata, check_decode_metadata, pad
from hwsafe.errors import MetadataError
from hwsafe.memory.arena import Arena
from hwsafe.sanitizer.findings import Finding
from hwsafe.sanitizer.patching import Hooks, followed_by, wrapped
from hwsafe.sanitizer.schemas import Access, Operator
from hwsafe.sanitizer.sites import here
from hwsafe.sanitizer.watcher import Watcher
from hwsafe.streams import Download, Staging
from hwsafe.streams.holding import Holder

_Call = Callable[..., Any]
_TOLIST = Operator("tolist", ((0, "self", Access.READ),), waits=True)
_UPLOAD = Operator("Staging.upload", ((0, "tensor", Access.OVERWRITE),))
_PAD = Operator(
    "pad_decode_metadata", ((0, "buffers", Access.OVERWRITE), (1, "values", Access.GLANCE))
)


def call_hooks(watcher: Watcher) -> Hooks:
    regions = watcher.regions

    def tolist(original: _Call, tensor: Tensor) -> Any:
        return watcher.run(_TOLIST, original, (tensor,), {})

    def shown_or_saved(original: _Call, tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        watcher.require_awake(original.__name__, tensor)
        return original(tensor, *arguments, **options)

    def held(_: object, holder: Holder, storage: Any, stream: Any) -> None:
        watcher.keep(watcher.blocks.known(storage), stream)

    def saved(_: object, arena: Arena, *__: object) -> None:
        regions.note_sleep(arena)

    def restored(_: object, arena: Arena, policy: str, *__: object) -> None:
        regions.note_wake(arena, policy)

    yield wrapped(Tensor, "tolist", tolist)
    for name in ("__repr__", "__reduce_ex__"):
        yield wrapped(Tensor, name, shown_or_saved)
    yield wrapped(torch.nn.Parameter, "__reduce_ex__", shown_or_saved)
    yield wrapped(Holder, "hold", followed_by(held))
    yield wrapped(Arena, "save", followed_by(saved))
    yield wrapped(Arena, "restore", followed_by(restored))
    yield register_module_forward_pre_hook(lambda module, _: regions.note_forward(module))
    yield from _staging_hooks(watcher)
    yield from _pad_hooks(watcher)


def _first_rows(staging: Staging, rows: int) -> Tensor:
    return staging.tensor.detach()[:rows]


def _staging_hooks(watcher: Watcher) -> Hooks:
    ordering, accelerator = watcher.ordering, watcher.accelerator

    def upload(original: _Call, staging: Staging, values: Any) -> None:
        try:
            written = _first_rows(staging, len(values))
        except TypeError:  # The call itself will say what is wrong.
            written = staging.tensor
        watcher.run(_UPLOAD, lambda _: original(staging, values), (written,), {})

    @contextmanager
    def write(original: _Call, staging: Staging, rows: int | None = None) -> Iterator[Any]:
        with original(staging, rows) as array:
            yield array
            watcher.run(_UPLOAD, lambda _: None, (_first_rows(staging, len(array)),), {})

    # A download has a native event, which torch knows nothing of.
    def started(download: Download, staging: Staging, rows: int | None = None) -> None:
        if (device := accelerator.device_of(staging.tensor)) is not None:
            ordering.record(id(download), accelerator.current_stream(device))

    def landed(outcome: object, download: Download) -> None:
        if outcome is not False:
            ordering.wait(id(download))

    yield wrapped(Staging, "upload", upload)
    yield wrapped(Staging, "write", write)
    yield wrapped(Staging, "download", followed_by(started))
    yield wrapped(Download, "result", followed_by(landed))
    yield wrapped(Download, "done", followed_by(landed))


def _left_to_the_engine(values: dict[str, Any], seq_lens: object) -> set[str]:
    """After a pad from the host's lengths, the engine may yet write these fields' real rows."""
    given = {name for name, value in values.items() if value is not None}
    if seq_lens is None or "seq_lens" in given:
        return set()
    paging = set() if "block_table" in given else {"block_table", "slot_mapping"}
    return {"state_indices", *paging} - given


def _pad_hooks(watcher: Watcher) -> Hooks:
    def write(
        original: _Call, meta: DecodeMetadata, values: dict[str, Any], seq_lens: Any, *rest: Any
    ) -> None:
        operands = (meta.buffers.binding.tensors, list(values.values()))
        watcher.run(_PAD, lambda *_: original(meta, values, seq_lens, *rest), operands, {})
        if meta.buffers.backend.is_capturing():
            return
        try:
            with watcher.muted():
                check_decode_metadata(meta, ignore=_left_to_the_engine(values, seq_lens))
        except MetadataError as error:
            problem = str(error).partition(": ")[2]
            watcher.outlet.emit(
                Finding(
                    "bad-metadata",
                    f"metadata breaks a rule of layout {meta.layout.name!r}: {problem}",
                    "correct the real rows before hwsafe.pad_decode_metadata, or let it derive "
                    "them from seq_lens and query_lens",
                    {"padded": here()},
                )
            )
        watcher.outlet.raise_pending()

    yield wrapped(pad, "_write", write)
