"""The smallest third-party backend: the host's driver, under a name and defaults of its own."""

from hwsafe.backends.host import HostBackend


class PackedBackend(HostBackend):
    name = "packed"
    api_version = 1
    default_pack = True
