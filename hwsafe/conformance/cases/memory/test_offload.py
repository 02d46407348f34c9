"""Offloaded bytes come back, whatever holds them and however little of them changed."""

import pytest
import torch

import hwsafe
from hwsafe.conformance.harness import (
    MIB,
    cycle,
    filled,
    random_bytes,
    same_bits,
)

clause = pytest.mark.clause


@clause("memory.offload")
@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("backup", ["pinned", "pageable", "file"])
def test_offloaded_bytes_return(backup, pack):
    region = hwsafe.safe_map("weights")
    values = [
        random_bytes(1),
        random_bytes(5 * MIB + 3),
        (torch.randn(35 * MIB) * 0.02).bfloat16(),
        torch.randn(70_001).half(),
        torch.zeros(100_000),
    ]
    tensors = [filled(region, one) for one in values]
    with hwsafe.configure(backup=backup, pack=pack, scrub="poison"):
        slept = hwsafe.sleep()
        assert getattr(region.stats(), backup) >= slept.bytes_transferred > 0
        woken = hwsafe.wake()
    assert all(map(same_bits, tensors, values))
    assert slept.bytes_copied == woken.bytes_copied >= sum(one.nbytes for one in values)
    assert slept.tags == woken.tags == ("weights",)


@clause("memory.offload")
def test_a_backup_over_the_budget_spills_to_a_file():
    """Sleep problem 4."""
    region = hwsafe.safe_map("weights")
    values = random_bytes(160 * MIB)
    tensor = filled(region, values)
    with hwsafe.configure(backup="pinned", host_budget="70MiB"):
        hwsafe.sleep()
        stats = region.stats()
        hwsafe.wake()
    assert 0 < stats.pinned <= 70 * MIB
    assert stats.pinned + stats.file >= 160 * MIB
    assert same_bits(tensor, values)


@clause("memory.offload")
def test_reserving_and_releasing_the_backup():
    """Sleep problems 1, 2 and 3."""
    region = hwsafe.safe_map("weights")
    tensor = filled(region, random_bytes(70 * MIB))
    with hwsafe.configure(backup="pinned"):
        region.reserve_backup().result(timeout=60)
        reserved = region.stats().pinned
        assert reserved >= 70 * MIB
        values = random_bytes(MIB)
        tensor[:MIB].copy_(values)
        slept, _ = cycle()
        assert slept.bytes_copied >= 70 * MIB
        assert "/s)" in str(slept)
        assert region.stats().pinned == reserved
        with hwsafe.configure(keep_backup=False):
            cycle()
        assert region.stats().pinned == 0
        cycle()
    assert same_bits(tensor[:MIB], values)


def flip_bit(words):
    words[123_457] ^= 1 << 17


def swap_words(words):
    words[[70_000, 70_001]] = words[[70_001, 70_000]]


def swap_distant_words(words):
    words[[16_384, 16_388]] = words[[16_388, 16_384]]


def swap_pages(words):
    words[:16_384], words[16_384:32_768] = words[16_384:32_768].clone(), words[:16_384].clone()


def add_and_subtract(words):
    words[5] += 1
    words[7] -= 1


@clause("memory.changes")
@pytest.mark.parametrize("backup", ["pinned", "file"])
@pytest.mark.parametrize(
    "change", [flip_bit, swap_words, swap_distant_words, swap_pages, add_and_subtract]
)
def test_a_small_change_is_saved(change, backup):
    words = random_bytes(4 * MIB).view(torch.int32)
    tensor = filled(hwsafe.safe_map("weights"), words)
    with hwsafe.configure(backup=backup):
        cycle()
        change(words)
        version = tensor._version
        tensor.data.copy_(words)
        assert tensor._version == version  # As after a raw kernel's write.
        cycle()
    assert same_bits(tensor, words)


@clause("memory.changes")
def test_contents_that_pack_better_and_worse_in_turn():
    region = hwsafe.safe_map("weights")
    tensor = region.empty(3 * MIB, dtype=torch.bfloat16)
    noise = random_bytes(6 * MIB).view(torch.bfloat16)
    weights, zeros = torch.randn(3 * MIB).bfloat16(), torch.zeros_like(noise)
    with hwsafe.configure(pack=True):
        for values in (zeros, weights, torch.cat([noise[:40_000], weights[40_000:]]), noise, zeros):
            tensor.copy_(values)
            cycle()
            assert same_bits(tensor, values)
