"""Keeping memory alive for another stream, and moving values to and from a device."""

from hwsafe.streams.keepalive import stream_keepalive
from hwsafe.streams.staging import Download, Staging

__all__ = ["Download", "Staging", "stream_keepalive"]
