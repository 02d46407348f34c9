"""Runs benchmarks, stores their results as JSON, and rewrites the tables and chart in the docs."""

import argparse
import importlib.util
import json
from pathlib import Path

import torch

import hwsafe
from benchmarks import engine, indexing, publish, sanitizer, sleep, step

EVERYWHERE = {
    "gather": indexing.gather,
    "compiled": indexing.compiled,
    "widths": indexing.widths,
    "put-repeat": indexing.put_and_repeat,
    "padding": step.padding,
}
CUDA_ONLY = {"streams": step.streams, "sleep": sleep.beside_peers, "sleep-scaling": sleep.scaling}
CUDA_ONLY |= {
    "sanitizer": sanitizer.findings,
    "sanitizer-overhead": sanitizer.overhead,
    "sanitizer-memory": sanitizer.memory,
}
if importlib.util.find_spec("vllm"):
    CUDA_ONLY["engine"] = engine.beside_stock


def main() -> None:
    backend = hwsafe.backend()
    parts = EVERYWHERE | (CUDA_ONLY if backend.name == "cuda" else {})
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; default all"
    )
    parser.add_argument("--publish-only", action="store_true", help="use the stored results")
    arguments = parser.parse_args()
    for name in set(arguments.parts) - set(parts):
        parser.error(f"the {backend.name} backend has no part {name!r}")

    path = publish.RESULTS / f"{backend.name}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in [] if arguments.publish_only else arguments.parts or parts:
        machine = {**backend.describe(), "torch": str(torch.__version__)}
        results[name] = {"machine": machine, "rows": list(parts[name]())}
        path.write_text(json.dumps(results, indent=1) + "\n")
    publish.publish(Path(__file__).parent.parent / "docs")


if __name__ == "__main__":
    main()
