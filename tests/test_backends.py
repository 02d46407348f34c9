import importlib.util
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import hwsafe
from hwsafe import backends
from hwsafe.backends import registry
from hwsafe.backends.cuda import CudaBackend
from hwsafe.conformance.harness import MIB, filled, in_child

ROOT = Path(__file__).parent.parent


def import_and_fork():
    import hwsafe

    device = hwsafe.backend().device
    hwsafe.safe_map("weights")
    assert threading.active_count() == 1
    assert not torch.cuda.is_initialized()
    if (child := os.fork()) == 0:
        os._exit(
            hwsafe.masked_gather(
                torch.ones(1, device=device), torch.tensor([1], device=device)
            ).item()
            != 0
        )
    assert os.waitpid(child, 0)[1] == 0


def test_import_leaves_the_process_safe_to_fork():
    in_child(import_and_fork)


def fork_while_asleep():
    tensor = filled(hwsafe.safe_map("weights", device="cpu"), torch.ones(MIB))
    hwsafe.sleep()
    if (child := os.fork()) == 0:
        hwsafe.wake()
        intact = tensor.numpy().all()
        tensor.numpy()[:] = 2
        hwsafe.sleep()
        hwsafe.regions()[0].close(force=True)
        os._exit(not intact)
    assert os.waitpid(child, 0)[1] == 0
    hwsafe.wake()
    assert (tensor == 1).all()


def test_a_forked_child_leaves_its_parents_backup_alone():
    in_child(fork_while_asleep, seconds=60)


def test_a_missing_native_module_does_not_fall_back_to_the_host(monkeypatch):
    monkeypatch.setattr(CudaBackend, "why_absent", lambda self: None)
    monkeypatch.setattr(registry, "load", registry.load.__wrapped__)
    monkeypatch.setitem(sys.modules, "hwsafe._native.cuda", None)
    monkeypatch.delenv("HWSAFE_BACKEND", raising=False)
    with pytest.raises(
        hwsafe.BackendError, match=r"native cuda module cannot be loaded.*reinstall"
    ):
        backends.backend.__wrapped__()
    monkeypatch.setenv("HWSAFE_BACKEND", " Host ")
    assert backends.backend.__wrapped__().name == "host"


def native_module(name):
    spec = importlib.util.find_spec(f"hwsafe._native.{name}")
    if spec is None:
        pytest.skip(f"the {name} module was not built")
    return spec.origin


@pytest.mark.parametrize("name", ["host", "cuda"])
def test_a_native_module_links_neither_torch_nor_a_driver(name):
    needed = subprocess.run(
        ["ldd", native_module(name)], capture_output=True, text=True, check=True
    ).stdout
    assert "libc.so" in needed
    assert not any(library in needed for library in ("libtorch", "libc10", "libcuda"))


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="there is a driver")
def test_the_cuda_module_imports_without_a_driver_and_says_what_is_missing():
    native_module("cuda")
    with pytest.raises(hwsafe.DriverError, match=r"driver cannot be loaded|cuInit failed"):
        importlib.import_module("hwsafe._native.cuda").Queue(0)


def test_our_dlpack_declarations_have_the_layout_of_torchs(tmp_path):
    pairs = {
        ("Tensor", "DLTensor"): [
            "data",
            "device",
            "ndim",
            "dtype",
            "shape",
            "strides",
            "byte_offset",
        ],
        ("DataType", "DLDataType"): ["code", "bits", "lanes"],
        ("Device", "DLDevice"): [("type", "device_type"), ("index", "device_id")],
        ("ExchangeTable", "DLPackExchangeAPI"): [("view", "dltensor_from_py_object_no_sync")],
    }
    checks = [
        "kCpu == kDLCPU && kInt == kDLInt && kComplex == kDLComplex",
        "sizeof(Tensor) == sizeof(DLTensor)",
    ]
    for (ours, theirs), members in pairs.items():
        for own, other in ((name, name) if isinstance(name, str) else name for name in members):
            checks.append(f"offsetof({ours}, {own}) == offsetof({theirs}, {other})")
    source = tmp_path / "layout.cpp"
    source.write_text(
        '#include <cstddef>\n#include "ATen/dlpack.h"\n#include "core/dlpack.h"\n'
        "using namespace hwsafe::dlpack;\n"
        + "".join(f"static_assert({check});\n" for check in checks)
    )
    includes = [f"-I{ROOT / 'csrc'}", f"-I{Path(torch.__file__).parent / 'include'}"]
    done = subprocess.run(
        [shutil.which("c++"), "-std=c++17", "-fsyntax-only", *includes, source], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


def async_allocator_is_refused():
    with pytest.raises(hwsafe.BackendError, match="native caching allocator"):
        hwsafe.safe_map("weights").empty(1)


@pytest.mark.needs("graphs")
def test_an_allocator_without_pools_is_refused():
    in_child(
        async_allocator_is_refused, variables={"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}
    )


def multiply_while_asleep():
    ones = torch.ones(256, 256, device="cuda", dtype=torch.bfloat16)
    with hwsafe.safe_map("weights") as weights:
        torch.nn.functional.linear(ones @ ones, ones, ones[0])
    assert weights.stats().live == 0
    hwsafe.sleep()
    assert torch.nn.functional.linear(ones @ ones, ones, ones[0] * 0)[0, 0] == 65_536


@pytest.mark.needs("graphs")
def test_cublas_keeps_no_workspace_in_a_region():
    in_child(multiply_while_asleep)


@pytest.mark.needs("streams")
def test_regions_on_the_host_and_an_accelerator_sleep_together():
    """Sleep problem 27, as far as one accelerator can show it."""
    places = [hwsafe.backend().device, torch.device("cpu")]
    tensors = [filled(hwsafe.safe_map(place.type, device=place), torch.ones(9)) for place in places]
    with pytest.raises(hwsafe.ArgumentError, match="use another tag"):
        hwsafe.safe_map("cpu", device=places[0])
    with pytest.raises(hwsafe.ArgumentError, match="there is no device"):
        hwsafe.safe_map("far", device=99)
    hwsafe.sleep()
    hwsafe.wake()
    assert [(tensor.device, tensor.sum().item()) for tensor in tensors] == [
        (place, 9) for place in places
    ]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_one_region_on_two_devices():
    """Sleep problem 27."""
    tensors = []
    for index in (1, 0):
        with hwsafe.safe_map("weights", device=index):
            tensors.append(torch.full((9,), index + 1, device=index))
    assert hwsafe.sleep().bytes_freed >= 4 * MIB
    hwsafe.wake()
    assert [tensor.sum().item() for tensor in tensors] == [18, 9]
    assert torch.cuda.current_device() == 0


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs CUDA")
def test_memory_is_rdma_capable_where_the_device_allows():
    """Sleep problem 23."""
    from cuda.bindings import driver

    tensor = hwsafe.safe_map("kv").empty(1)
    supported = (
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
    )
    capable = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE
    for _ in range(2):
        assert bool(driver.cuPointerGetAttribute(capable, tensor.data_ptr())[1]) == bool(
            driver.cuDeviceGetAttribute(supported, 0)[1]
        )
        hwsafe.sleep()
        hwsafe.wake()
