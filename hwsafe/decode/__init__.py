"""Padding a decode step's metadata to the size of a captured graph, and checking it."""

from hwsafe.decode.buffers import DecodeBuffers
from hwsafe.decode.check import check_decode_metadata
from hwsafe.decode.fields import Extra
from hwsafe.decode.layout import Layout
from hwsafe.decode.metadata import DecodeMetadata
from hwsafe.decode.pad import dummy_decode_metadata, pad_decode_metadata, view_decode_metadata

__all__ = [
    "DecodeBuffers",
    "DecodeMetadata",
    "Extra",
    "Layout",
    "check_decode_metadata",
    "dummy_decode_metadata",
    "pad_decode_metadata",
    "view_decode_metadata",
]
