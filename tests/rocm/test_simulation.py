"""The controls: code that is right on CUDA fails on the simulated runtime."""

import ctypes

import pytest
from hip import hip

from hwsafe.conformance.harness import MIB, in_child
from tests.rocm.simulated.controls import DIRT, Simulation, create, ok, set_access


@pytest.fixture
def address(simulation):
    """Of two handles of 1 MiB in one reservation."""
    address = int(ok(hip.hipMemAddressReserve(2 * MIB, 0, None, 0)))
    handles = {start: ok(create(MIB)) for start in (address, address + MIB)}
    for start, handle in handles.items():
        ok(hip.hipMemMap(start, MIB, 0, handle, 0))
    ok(set_access(address, 2 * MIB))
    yield address
    for start, handle in handles.items():
        ok(hip.hipMemUnmap(start, MIB))
        ok(hip.hipMemRelease(handle))
    ok(hip.hipMemAddressFree(address, 2 * MIB))


def test_one_large_handle_is_refused_and_the_error_remembered(simulation):
    assert create(257 * MIB)[0] == hip.hipError_t.hipErrorOutOfMemory
    assert hip.hipGetLastError()[0] == hip.hipError_t.hipErrorOutOfMemory


def test_one_unmap_over_two_handles(simulation, address):
    assert simulation.caught(hip.hipMemUnmap(address, 2 * MIB))


def test_access_set_a_handle_at_a_time(simulation, address):
    assert simulation.caught(set_access(address + MIB, MIB))


def test_one_memset_over_two_handles(simulation, address):
    stream = ok(hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking))
    assert simulation.caught(hip.hipMemsetAsync(address, 0, 2 * MIB, stream))


def test_a_scrub_that_is_not_waited_for(simulation, address):
    stream = ok(hip.hipStreamCreateWithFlags(hip.hipStreamNonBlocking))
    ok(hip.hipMemsetAsync(address, 0, MIB, stream))
    assert set(ctypes.string_at(address, MIB)) == {DIRT}
    assert simulation.caught(hip.hipMemUnmap(address, MIB))
    ok(hip.hipStreamSynchronize(stream))
    assert set(ctypes.string_at(address, MIB)) == {0}


def test_trusting_that_a_freed_address_comes_back(simulation):
    simulation.give_away_every = 1
    old = int(ok(hip.hipMemAddressReserve(MIB, 0, None, 0)))
    ok(hip.hipMemAddressFree(old, MIB))
    new = int(ok(hip.hipMemAddressReserve(MIB, 0, old, 0)))
    handle = ok(create(MIB))
    assert simulation.caught(hip.hipMemMap(old, MIB, 0, handle, 0))
    assert simulation.caught(hip.hipMemAddressFree(old, MIB))
    ok(hip.hipMemRelease(handle))
    ok(hip.hipMemAddressFree(new, MIB))


def ignore_a_violation():
    Simulation.running()
    hip.hipMemAddressFree(MIB, MIB)


def test_a_violation_that_nobody_sees_fails_the_process():
    with pytest.raises(AssertionError, match="exit code 70"):
        in_child(ignore_a_violation)
