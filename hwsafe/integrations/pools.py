"""The tagged memory pools that vLLM and vllm-ascend have in common, each as a region."""

import gc
import logging
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

import hwsafe
from hwsafe.integrations.startup import Engine

Tags = tuple[str, ...] | str

# Under vLLM's logger, so that it shares its handlers and level.
logger = logging.getLogger("vllm.hwsafe")


class _Entered(threading.local):
    def __init__(self) -> None:
        self.tags: list[str] = []


class TaggedPools:
    default_tag = "default"

    def __init__(self) -> None:
        self._regions: dict[str, hwsafe.Region] = {}
        self._entered = _Entered()

    @contextmanager
    def use_memory_pool(self, tag: str | None = None) -> Iterator[None]:
        region = self._region(self.default_tag if tag is None else tag)
        self._trim(region)  # A workspace that has been outgrown makes way for its successor.
        self._entered.tags.append(region.tag)
        try:
            with region:
                yield
        finally:
            self._entered.tags.pop()
        self._trim(region)  # The engine sizes its KV cache from the memory that is free next.

    def get_current_usage(self) -> int:
        return sum(region.stats().size for region in self._regions.values())

    def _region(self, tag: str) -> hwsafe.Region:
        # The engine's device, even if HWSAFE_BACKEND names another.
        device = torch.accelerator.current_accelerator(check_available=True)
        region = self._regions[tag] = hwsafe.safe_map(tag, device=device)
        if region.asleep:  # It holds what is left of an engine that was shut down asleep.
            self._wake([tag])
        return region

    def _trim(self, region: hwsafe.Region) -> None:
        if region.tag not in self._entered.tags:
            region.trim()

    def _sleep(
        self, tags: Iterable[str], offload_tags: Tags | None, discard: Collection[int] = ()
    ) -> None:
        offloaded = as_tags(self.default_tag if offload_tags is None else offload_tags)
        fates = {
            tag: "offload" if tag in offloaded else "discard"
            for tag in tags
            if tag in self._regions
        }
        gc.collect()  # Tensors in dead cycles would be backed up, or stay on the device.
        if fates:
            logger.info("hwsafe: %s", hwsafe.sleep(*fates, on_sleep=fates, discard=discard))
        hwsafe.backend().empty_cache()

    def _wake(self, tags: Collection[str]) -> None:
        if not tags:
            return
        try:
            report = hwsafe.wake(*tags)
        except hwsafe.OutOfMemoryError:
            gc.collect()  # A trainer in this process may have left tensors in dead cycles.
            report = hwsafe.wake(*tags)
        logger.info("hwsafe: %s", report)


def as_tags(tags: Tags) -> tuple[str, ...]:
    return (tags,) if isinstance(tags, str) else tags


def replace_singleton(
    engine: Engine, theirs: Any, ours: type[TaggedPools], *, internal: Collection[str] = ()
) -> None:
    """Makes `theirs.get_instance()` return an `ours`. Nothing calls the `internal` methods then."""
    if not hasattr(theirs, "instance") or not hasattr(theirs, "get_instance"):
        raise engine.refusal(f"{theirs.__name__} is no longer a singleton")
    if isinstance(theirs.instance, ours):
        return
    if theirs.instance is not None:
        raise engine.refusal(f"a {type(theirs.instance).__name__} is in charge already")
    engine.require_same_calls(theirs, ours, apart_from={"get_instance", *internal})
    engine.announce(logger)
    theirs.instance = ours()
