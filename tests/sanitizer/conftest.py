import pytest

import hwsafe
from benchmarks.bugs import Gpu
from hwsafe.sanitizer import scope
from tests.sanitizer.simulation import SimulatedAccelerator, Simulation


@pytest.fixture
def gpu(monkeypatch):
    """The real accelerator if there is one, and else a simulated one."""
    if "streams" in hwsafe.backend().capabilities:
        return Gpu.real()
    simulation = Simulation()
    monkeypatch.setattr(scope, "Accelerator", lambda: SimulatedAccelerator(simulation))
    return Gpu(simulation, hwsafe.backend().device, simulation.pinned)
