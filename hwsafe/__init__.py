"""Safety primitives for LLM inference engines, with the same semantics on every device."""

from typing import TYPE_CHECKING

from hwsafe.backends import Backend, backend
from hwsafe.config import configure
from hwsafe.decode import (
    DecodeBuffers,
    DecodeMetadata,
    Extra,
    Layout,
    check_decode_metadata,
    dummy_decode_metadata,
    pad_decode_metadata,
    view_decode_metadata,
)
from hwsafe.errors import (
    ArgumentError,
    ArgumentTypeError,
    AsleepError,
    BackendError,
    BackupError,
    BusyError,
    ConfigError,
    DriverError,
    Error,
    GroupError,
    MetadataError,
    OutOfMemoryError,
    SanitizerError,
    StateError,
    UnknownTagError,
)
from hwsafe.indexing import VocabShard, masked_gather, masked_put, masked_repeat, vocab_shard
from hwsafe.memory import (
    Region,
    RegionStats,
    Report,
    preserve,
    region_of,
    regions,
    safe_map,
    scrub_on_wake,
    sleep,
    suspend_capture,
    wake,
)
from hwsafe.streams import Download, Staging, stream_keepalive

if TYPE_CHECKING:
    from hwsafe.sanitizer import sanitize
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use, so that a program that never asks for it pays nothing.
        if name == "sanitize":
            from hwsafe.sanitizer import sanitize

            return sanitize
        raise AttributeError(f"module 'hwsafe' has no attribute {name!r}")


__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "AsleepError",
    "Backend",
    "BackendError",
    "BackupError",
    "BusyError",
    "ConfigError",
    "DecodeBuffers",
    "DecodeMetadata",
    "Download",
    "DriverError",
    "Error",
    "Extra",
    "GroupError",
    "Layout",
    "MetadataError",
    "OutOfMemoryError",
    "Region",
    "RegionStats",
    "Report",
    "SanitizerError",
    "Staging",
    "StateError",
    "UnknownTagError",
    "VocabShard",
    "backend",
    "check_decode_metadata",
    "configure",
    "dummy_decode_metadata",
    "masked_gather",
    "masked_put",
    "masked_repeat",
    "pad_decode_metadata",
    "preserve",
    "region_of",
    "regions",
    "safe_map",
    "sanitize",
    "scrub_on_wake",
    "sleep",
    "stream_keepalive",
    "suspend_capture",
    "view_decode_metadata",
    "vocab_shard",
    "wake",
]
