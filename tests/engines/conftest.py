"""The engines are not dependencies. `make test-engines` installs them and runs these tests."""

import os

import pytest

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")


@pytest.fixture(autouse=True)
def _switched_on(monkeypatch):
    monkeypatch.setenv("HWSAFE_ENGINE", "1")
