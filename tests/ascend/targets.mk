# Installing torch-npu without CANN breaks `import torch`, so it gets an environment of its own,
# which borrows torch and the test tools from .venv.
ASCEND := $(abspath .cache/ascend)
TORCH_NPU := torch-npu==2.13.0
ASCEND_PYTHON := LD_LIBRARY_PATH=$(ASCEND)/simulator/lib $(ASCEND)/venv/bin/python
ASCEND_PATH := PATH="$(ASCEND)/venv/bin:$(abspath $(BIN)):$$PATH"
ASCEND_PYTEST := HWSAFE_BACKEND=ascend $(ASCEND_PYTHON) -m pytest -p tests.ascend.plugin
ASCEND_HALF := hwsafe/conformance/cases/memory
SITE_PACKAGES := -c 'import site; print(site.getsitepackages()[0])'

.PHONY: test-ascend test-ascend-memory test-ascend-steps ascend-environment

# Each process has a simulated device to itself, so the halves run side by side.
test-ascend: ascend-environment
	$(MAKE) --jobs 2 --keep-going --output-sync test-ascend-memory test-ascend-steps

test-ascend-memory: ascend-environment
	$(ASCEND_PYTEST) $(ASCEND_HALF)

test-ascend-steps: ascend-environment
	$(ASCEND_PYTEST) tests/ascend hwsafe/conformance/cases --ignore=$(ASCEND_HALF)

ascend-environment: $(ASCEND)/installed $(ASCEND)/simulated

$(ASCEND)/ready: .venv/tools
	$(BIN)/python -m venv $(ASCEND)/venv
	$(BIN)/python -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")' \
	  > "$$($(ASCEND_PYTHON) $(SITE_PACKAGES))/shared.pth"
	$(ASCEND_PYTHON) -m pip install --quiet 'scikit-build-core>=0.11' 'pybind11>=3.0' pyyaml
	$(ASCEND_PYTHON) -m pip install --quiet --no-deps $(TORCH_NPU)
	$(ASCEND_PATH) cmake --version > /dev/null || $(ASCEND_PYTHON) -m pip install --quiet cmake ninja
	touch $@

# Nothing is timed here, so the quickest build will do.
$(ASCEND)/installed: $(ASCEND)/ready $(NATIVE)
	$(ASCEND_PATH) HWSAFE_BUILD_ASCEND=ON HWSAFE_BUILD_CUDA=OFF HWSAFE_BUILD_ROCM=OFF \
	  $(ASCEND_PYTHON) -m pip install --quiet --no-build-isolation --editable . \
	  --config-settings build-dir=$(ASCEND)/build \
	  --config-settings cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0
	touch $@

$(ASCEND)/simulated: $(ASCEND)/ready $(wildcard tests/ascend/simulator/*)
	$(ASCEND_PATH) cmake -S tests/ascend/simulator -B $(ASCEND)/simulator --log-level=WARNING \
	  -DHWSAFE_ACL_INCLUDE_DIR="$$($(ASCEND_PYTHON) $(SITE_PACKAGES))/torch_npu/include/third_party/acl/inc"
	$(ASCEND_PATH) cmake --build $(ASCEND)/simulator --parallel 2 > /dev/null
	touch $@
