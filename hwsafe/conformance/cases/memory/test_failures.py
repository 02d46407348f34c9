import gc
import itertools
import os
import resource
import signal
import threading
import time

import pytest
import torch

import hwsafe
from hwsafe.conformance import witness
from hwsafe.conformance.harness import MIB, in_child, random_bytes, same_bits, under_fault

clause = pytest.mark.clause


class Scene:
    """Two regions with offloaded, preserved, filled and discarded bytes."""

    def __init__(self, size=3 * MIB):
        self.weights = hwsafe.safe_map("weights")
        self.kv = hwsafe.safe_map("kv", on_sleep="discard")
        self.sizes = [(self.weights, size), (self.weights, 999), (self.kv, 5000), (self.kv, size)]
        self.tensors = [region.empty(size, dtype=torch.uint8) for region, size in self.sizes]
        hwsafe.preserve(self.tensors[2])
        hwsafe.scrub_on_wake(self.tensors[3][:100], fill=7)
        self.write()

    def write(self):
        self.values = [random_bytes(size) for _, size in self.sizes]
        for tensor, values in zip(self.tensors, self.values, strict=True):
            tensor.copy_(values)

    def assert_in_place(self):
        assert not self.weights.asleep
        assert not self.kv.asleep
        assert all(map(same_bits, self.tensors, self.values))

    def assert_asleep(self):
        assert all(r.asleep and r.stats().mapped == 0 for r in (self.weights, self.kv))

    def assert_woken(self):
        self.values[3].zero_()[:100] = 7
        self.assert_in_place()


@clause("memory.rollback")
@pytest.mark.alone
@pytest.mark.parametrize("backup", ["pinned", "file"])
@pytest.mark.parametrize("first_sleep", [True, False])
def test_each_driver_call_fails_in_turn(first_sleep, backup):
    """Sleep problems 5, 6 and 7."""
    scene, failures = Scene(), 0
    with hwsafe.configure(backup=backup, keep_backup=not first_sleep):
        hwsafe.sleep()
        hwsafe.wake()
        used = witness.used_bytes()
        for number in itertools.count(1):
            scene.write()
            sleep_reached, raised = under_fault(hwsafe.sleep, number)
            if raised:
                scene.assert_in_place()
                hwsafe.sleep()
            failures += raised
            scene.assert_asleep()
            wake_reached, raised = under_fault(hwsafe.wake, number)
            if raised:
                scene.assert_asleep()
                hwsafe.wake()
            failures += raised
            scene.assert_woken()
            if not (sleep_reached or wake_reached):
                break
    assert failures >= 8
    gc.collect()
    assert witness.used_bytes() - used < 64 * MIB


@clause("memory.rollback")
def test_a_full_disk_fails_the_sleep_and_loses_nothing():
    scene = Scene()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with hwsafe.configure(backup="file"):
        hwsafe.sleep()
        hwsafe.wake()
        scene.write()
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
        try:
            with pytest.raises(OSError, match="cannot write the backup file") as raised:
                hwsafe.sleep()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert isinstance(raised.value, hwsafe.BackupError)
        scene.assert_in_place()
        hwsafe.sleep()
    hwsafe.wake()
    scene.assert_woken()


def interrupt_at_every_moment():
    scene, outcomes = Scene(size=MIB), set()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
    hwsafe.sleep()
    hwsafe.wake()
    scene.write()
    seconds = {call: call().seconds for call in (hwsafe.sleep, hwsafe.wake)}
    for call in [hwsafe.sleep, hwsafe.wake] * 150:
        was_asleep = scene.weights.asleep
        if not was_asleep:
            scene.write()
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-5 + 1.2 * seconds[call] * torch.rand(1).item())
            call()
            time.sleep(1)
        except KeyboardInterrupt:
            outcomes.add((call, scene.weights.asleep))
        if scene.weights.asleep:
            scene.assert_asleep()
        else:
            scene.assert_woken() if was_asleep else scene.assert_in_place()
        call()
        if was_asleep:
            scene.assert_woken()
    assert {(hwsafe.sleep, False), (hwsafe.wake, True)} <= outcomes


@clause("memory.rollback")
def test_ctrl_c_at_any_moment():
    in_child(interrupt_at_every_moment)


@clause("memory.out-of-memory")
@pytest.mark.alone
def test_a_wake_without_room_can_be_retried():
    """Sleep problems 5 and 6."""
    scene = Scene(size=128 * MIB)
    hwsafe.sleep()
    with witness.crowded(leave=200 * MIB):
        for _ in range(2):
            with pytest.raises(torch.OutOfMemoryError, match="still asleep") as raised:
                hwsafe.wake()
            assert isinstance(raised.value, hwsafe.OutOfMemoryError)
            assert raised.value.needed >= 256 * MIB
            assert raised.value.free is not None
            scene.assert_asleep()
    hwsafe.wake()
    scene.assert_woken()


@clause("memory.out-of-memory")
@pytest.mark.alone
def test_wake_waits_for_room():
    """Sleep problem 26."""
    scene = Scene(size=128 * MIB)
    hwsafe.sleep()
    crowd = witness.crowded(leave=200 * MIB)
    leaving = threading.Timer(0.5, crowd.__exit__, (None, None, None))
    crowd.__enter__()
    leaving.start()
    assert hwsafe.wake(timeout=60).seconds > 0.3
    leaving.join()
    scene.assert_woken()


def sleep_and_wake_when_full():
    scene = Scene(size=MIB if hwsafe.backend().device_type == "cpu" else 200 * MIB)
    with witness.crowded(leave=0):
        hwsafe.sleep()
        scene.assert_asleep()
    hwsafe.wake()
    scene.assert_woken()


@clause("memory.out-of-memory")
@pytest.mark.alone
def test_the_first_sleep_works_on_a_full_device():
    in_child(sleep_and_wake_when_full)


@clause("memory.threads")
def test_in_use_holds_off_sleep():
    """Sleep problem 9."""
    region = hwsafe.safe_map("weights")
    entered, leave = threading.Event(), threading.Event()

    def use():
        with region.in_use():
            entered.set()
            leave.wait()

    thread = threading.Thread(target=use)
    thread.start()
    entered.wait()
    with pytest.raises(TimeoutError, match="still use"):
        hwsafe.sleep(timeout=0.05)
    threading.Timer(0.2, leave.set).start()
    hwsafe.sleep()
    assert leave.is_set()
    thread.join()
    hwsafe.wake()
    with region, pytest.raises(hwsafe.StateError, match="this thread is inside"):
        hwsafe.sleep()


@clause("memory.threads")
def test_a_waiting_sleep_does_not_starve_a_thread_that_it_waits_for():
    region = hwsafe.safe_map("weights")
    sleeper, worker = threading.Thread(target=hwsafe.sleep), threading.Thread(target=region.stats)
    with region.in_use():
        sleeper.start()
        time.sleep(0.2)
        worker.start()
        worker.join(60)
        assert not worker.is_alive()
    sleeper.join()
    assert region.asleep


def allocate_and_free_during_sleeps():
    scene, stop, problems, checked = Scene(size=MIB), threading.Event(), [], []

    def work(seed):
        held = []
        for turn in itertools.count(seed):
            if stop.is_set():
                return
            if len(held) > 3:
                del held[0]  # At any moment, also in the middle of a sleep.
            try:
                with scene.weights:
                    tensor = torch.empty(
                        1 + turn * 7919 % 700_000, dtype=torch.int32, device=device
                    )
                    with hwsafe.suspend_capture():
                        held.append(
                            (tensor.copy_(torch.full(tensor.shape, turn, dtype=torch.int32)), turn)
                        )
                        checked.append(bool((held[0][0].cpu() == held[0][1]).all()))
            except hwsafe.AsleepError:
                time.sleep(0.001)
            except BaseException as error:
                problems.append(error)
                return

    device = hwsafe.backend().device
    threads = [threading.Thread(target=work, args=(1000 * n,)) for n in range(8)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(40):
            time.sleep(0.01)
            hwsafe.sleep()
            hwsafe.wake()
    finally:
        stop.set()
    for thread in threads:
        thread.join()
    assert not problems, problems
    assert len(checked) > 40
    assert all(checked)
    scene.assert_woken()


@clause("memory.threads")
def test_eight_threads_during_sleeps():
    in_child(allocate_and_free_during_sleeps)


@clause("memory.endurance")
@pytest.mark.alone
def test_a_thousand_cycles_stay_flat():
    """Sleep problem 7."""
    scene = Scene(size=256 * 1024)

    def usage_after(cycles):
        for turn in range(cycles):
            scene.tensors[0][:8].copy_(random_bytes(8))
            passing = scene.weights.empty(100_000) if turn % 10 == 0 else None
            hwsafe.sleep()
            del passing
            hwsafe.wake()
        gc.collect()
        return witness.used_bytes(), witness.process_status("RssAnon"), witness.open_files()

    before, after = usage_after(50), usage_after(1000)
    assert after[0] - before[0] < 8 * MIB
    assert after[1] - before[1] < 8 * MIB
    assert after[2] <= before[2]
