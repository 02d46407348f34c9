"""torch_npu submits operators from a second thread, so a direct ACL call can overtake them."""

import time
import weakref

import torch

import hwsafe
from hwsafe.conformance.harness import eventually, filled, on_device, stall
from tests.ascend import acl


def test_an_upload_follows_the_operators_before_it():
    def after_zeroing(write):
        target = on_device([1], torch.uint8)
        with acl.slow_launches():
            target.zero_()
            write(target)
            return target.item()

    stream = torch.npu.current_stream().npu_stream
    assert after_zeroing(lambda t: acl.call("aclrtMemsetAsync", t.data_ptr(), 1, 7, 1, stream)) == 0
    assert after_zeroing(lambda t: hwsafe.Staging(t).upload([7])) == 7


def test_sleep_waits_for_operators_that_acl_has_not_seen():
    tensor = filled(hwsafe.safe_map("weights"), torch.ones(4))
    with acl.slow_launches():
        launched = acl.count("aclnnInplaceZero")
        tensor.zero_()
        assert acl.call("aclrtSynchronizeDevice") == 0
        assert acl.count("aclnnInplaceZero") == launched  # ACL's own wait has missed it.
        hwsafe.sleep()
    hwsafe.wake()
    assert tensor.cpu().tolist() == [0] * 4


def test_foreign_memory_is_held_for_operators_that_acl_has_not_seen():
    def released_early(protect):
        owner = on_device([1])
        wrapped = protect(torch.from_dlpack(owner))
        storage = weakref.ref(wrapped.untyped_storage())
        with acl.slow_launches():
            stall(500)
            del wrapped
            time.sleep(0.4)
        early = storage() is None
        torch.npu.synchronize()
        assert eventually(lambda: storage() is None)
        return early

    assert released_early(lambda tensor: tensor)
    assert not released_early(hwsafe.stream_keepalive)


def test_the_middle_of_a_pinned_block_is_held():
    pinned = torch.ones(8).pin_memory()
    source = torch.from_numpy(pinned.numpy()[4:])
    assert not source.is_pinned()  # Which alone would leave it unprotected.
    storage = weakref.ref(hwsafe.stream_keepalive(source).untyped_storage())
    stall(500)
    del source
    assert not eventually(lambda: storage() is None, seconds=0.2)
    torch.npu.synchronize()
    assert eventually(lambda: storage() is None)
