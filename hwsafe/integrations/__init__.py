"""Plugins that put hwsafe behind an engine's own sleep and wake. They use only the public API."""
