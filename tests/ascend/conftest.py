import importlib.util

# These need the environment of `make test-ascend`.
collect_ignore_glob = [] if importlib.util.find_spec("torch_npu") else ["test_*.py"]
