"""Streams and pinned memory, on the accelerator or else on a simulated one."""

import pytest
import torch

import hwsafe
from benchmarks.sanitizer import engine_step, held_after
from hwsafe.conformance.harness import capture, eventually
from tests.sanitizer.findings import finds

real_streams = pytest.mark.needs("streams")


def used_on_a_side_stream(gpu):
    tensor, side = torch.ones(4, device=gpu.device), gpu.module.Stream()
    side.wait_stream(gpu.module.current_stream())
    with gpu.module.stream(side):
        tensor[1:].sum()
    return tensor, side


def poll(what):
    assert eventually(what.query)


WAITS = {
    "stream": lambda gpu, side: side.synchronize(),
    "device": lambda gpu, side: gpu.module.synchronize(),
    "event": lambda gpu, side: side.record_event().synchronize(),
    "polled event": lambda gpu, side: poll(side.record_event()),
    "polled stream": lambda gpu, side: poll(side),
    "reverse wait": lambda gpu, side: gpu.module.current_stream().wait_stream(side),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_between_the_free_and_the_reuse_is_enough(wait, gpu):
    with finds():
        tensor, side = used_on_a_side_stream(gpu)
        del tensor
        WAITS[wait](gpu, side)
        torch.ones(4, device=gpu.device)


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_after_the_reuse_is_too_late(wait, gpu):
    with finds("freed-in-use"):
        tensor, side = used_on_a_side_stream(gpu)
        del tensor
        torch.ones(4, device=gpu.device)
        WAITS[wait](gpu, side)


def test_a_free_that_nothing_orders_raises_when_the_block_ends(gpu):
    with pytest.raises(hwsafe.SanitizerError, match="freed-in-use"), hwsafe.sanitize():
        used_on_a_side_stream(gpu)


def test_a_keepalive_for_the_wrong_stream_is_no_help(gpu):
    with finds("freed-in-use"):
        used_on_a_side_stream(gpu)[0].record_stream(gpu.module.Stream())


def test_the_sanitizers_own_look_at_ids_orders_nothing(gpu):
    ids = gpu.tensor([0])
    with finds("freed-in-use"):
        tensor, side = used_on_a_side_stream(gpu)
        with gpu.module.stream(side):
            tensor.index_select(0, ids)
        del tensor


@pytest.mark.parametrize("guard", ["record_stream", "wait at the top", None])
def test_a_prefetch_loop(guard, gpu):
    """Each batch is uploaded on a side stream, from a ring, while the one before is used."""
    with finds(*["freed-in-use"] * (guard is None)):
        main, side = gpu.module.current_stream(), gpu.module.Stream()
        ring, uploaded = gpu.pinned([[0.0] * 4] * 2), [gpu.module.Event() for _ in range(2)]
        total = torch.zeros(4, device=gpu.device)

        def prefetch(number):
            uploaded[number % 2].synchronize()
            ring[number % 2].fill_(number)
            if guard == "wait at the top":
                side.wait_stream(main)
            with gpu.module.stream(side):
                batch = torch.empty(4, device=gpu.device).copy_(ring[number % 2], True)
                uploaded[number % 2].record()
            return batch

        ahead = prefetch(0)
        for number in range(1, 3 if guard is None else 9):
            main.wait_stream(side)
            batch = ahead
            ahead = prefetch(number)
            total += batch
            if guard == "record_stream":
                batch.record_stream(main)
        if guard is None:
            main.synchronize()
        del batch
    assert guard is None or total.tolist() == [28] * 4


@pytest.mark.parametrize("read", [lambda t: t.tolist(), torch.sum, lambda t: t[0].item()])
@pytest.mark.parametrize("waited", [False, True])
def test_a_download_is_read_only_after_a_wait(read, waited, gpu):
    with finds(*["download-not-awaited"] * (not waited)):
        host = gpu.pinned([0, 0]).copy_(gpu.tensor([7, 8]), non_blocking=True)
        if waited:
            gpu.tensor([1]).item()
        read(host)


def test_only_the_bytes_in_flight_are_guarded(gpu):
    host, target = gpu.pinned([[1, 2], [3, 4], [5, 6]]), gpu.tensor([0, 0])
    with finds():
        target.copy_(host[1], non_blocking=True)
        host[::2].zero_()
        host.sum()
    with finds("upload-overwritten"):
        target.copy_(host[1], non_blocking=True)
        host[:, 1].zero_()


def test_a_round_trip_through_one_buffer_on_one_stream_is_in_order(gpu):
    host, first, second = gpu.pinned([0, 0]), gpu.tensor([1, 2]), gpu.tensor([0, 0])
    with finds():
        second.copy_(host, non_blocking=True)
        host.copy_(first, non_blocking=True)
        second.copy_(host, non_blocking=True)
        host.copy_(second * 2)
        assert host.tolist() == [2, 4]


def test_a_write_through_numpy_is_found_at_the_wait(gpu):
    host = gpu.pinned([1, 2])
    array = host.numpy()
    with finds("upload-overwritten"):
        target = gpu.tensor([0, 0]).copy_(host, non_blocking=True)
        array[0] = 3
        target.tolist()


def test_an_exception_that_frees_a_tensor_arrives_whole(gpu):
    with hwsafe.sanitize(), pytest.raises(ZeroDivisionError):
        gpu.tensor([1]).add(1 / 0)


def test_memory_stays_flat(gpu):
    (early, _), (late, _) = held_after(engine_step(gpu), [100, 600])
    assert late - early < 250  # Half an object a step.


@real_streams
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_to_is_a_copy_in_both_directions(mode, gpu):
    with finds("download-not-awaited"), mode():
        gpu.tensor([1]).to("cpu", non_blocking=True).tolist()
    with finds("upload-overwritten"), mode():
        host = gpu.pinned([1])
        host.to(gpu.device, non_blocking=True)
        host += 1
    with finds(), mode():
        pageable = torch.ones(2)
        pageable.to(gpu.device, non_blocking=True)
        pageable += 1


@real_streams
def test_torchs_device_independent_events_are_heard(gpu):
    with finds():
        for wait in (poll, torch.Event.synchronize, torch.Event.wait):
            tensor, side = used_on_a_side_stream(gpu)
            event = torch.Event(gpu.device)
            event.record(side)
            wait(event)
            del tensor
            torch.ones(4, device=gpu.device)
        tensor, side = used_on_a_side_stream(gpu)
        torch.accelerator.current_stream().wait_stream(side)
        del tensor


@real_streams
def test_staging_and_a_keepalive_of_foreign_memory_are_clean(gpu):
    with finds():
        staging = hwsafe.Staging(gpu.tensor([0, 0]))
        staging.upload([1, 2])
        assert staging.download().result().tolist() == [1, 2]
        tensor, side = used_on_a_side_stream(gpu)
        hwsafe.stream_keepalive(torch.from_dlpack(tensor), stream=side)
        hwsafe.stream_keepalive({"batch": tensor}, stream=side)
        del tensor


@real_streams
def test_a_backward_pass_across_streams_is_clean(gpu):
    with finds():
        weight, side = torch.ones(4, device=gpu.device, requires_grad=True), gpu.module.Stream()
        side.wait_stream(gpu.module.current_stream())
        with gpu.module.stream(side):
            hidden = weight * 2
        hwsafe.stream_keepalive(hidden, after=side).square().sum().backward()
        assert weight.grad.tolist() == [8] * 4


@pytest.mark.needs("graphs")
def test_a_capture_is_neither_disturbed_nor_blamed(gpu):
    with finds():
        table, ids, out = gpu.tensor([5, 6]), gpu.tensor([1]), gpu.tensor([0])
        graph = capture(lambda: out.copy_(table[ids]))
        graph.replay()
        assert out.item() == 6
        table = None
        torch.ones(2, device=gpu.device)
