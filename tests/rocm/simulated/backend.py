"""The ROCm Driver on the simulated runtime, serving CPU tensors."""

from hwsafe.backends import registry, rocm
from hwsafe.backends.host import HostBackend


class SimulatedBackend(rocm.HipRuntime, HostBackend):
    name = "rocm-simulated"
    api_version = registry.API_VERSION
    native_module = "rocm_simulated"
    default_backup = rocm.RocmBackend.default_backup
    default_pack = rocm.RocmBackend.default_pack

    def runtime(self):
        return "simulated"

    def allocator(self, device, owner):
        rocm.choose_recycling(self.native, (7, 2))
        return super().allocator(device, owner)

    def free_bytes(self, device):
        self.native  # noqa: B018  Loads the library that hip-python then finds.
        return self.ask_driver_free_bytes()
