# Each engine's released wheel goes into a folder of its own, without its dependencies.
ENGINES := .cache/engines

.PHONY: test-engines test-vllm test-sglang test-vllm-ascend

test-engines: test-vllm test-sglang test-vllm-ascend

test-vllm test-sglang: test-%: $(ENGINES)/%/installed .venv/installed
	PYTHONPATH=$(ENGINES)/$* $(BIN)/python -m pytest tests/engines/test_$*.py

test-vllm-ascend: $(ENGINES)/vllm-ascend/installed ascend-environment
	PYTHONPATH=$(ENGINES)/vllm-ascend HWSAFE_BACKEND=ascend \
	  $(ASCEND_PYTHON) -m pytest -p tests.ascend.plugin tests/engines/test_vllm_ascend.py

$(ENGINES)/%/installed: tests/engines/requirements/%.txt | .venv/tools
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --only-binary :all: \
	  --target $(@D) --requirement $<
	touch $@
