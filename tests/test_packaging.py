"""hwsafe as users get it: built by pip, and run away from the checkout. `make test-install`."""

import json
import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]


def run(*command, **options):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def commands(tmp_path):
    """A new environment that borrows this one's packages, but not its editable hwsafe."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    borrowed = [
        *site.getsitepackages(),
        *(entry for entry in sys.path if entry.endswith(("-packages", "/.."))),
    ]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    return tmp_path / "venv" / "bin"


def pip(commands, *arguments):
    run(commands / "python", "-m", "pip", *arguments, "--no-deps", cwd=commands)


def test_a_wheel_runs_the_demo_and_holds_a_third_partys_backend_to_the_contract(commands, tmp_path):
    pip(commands, "wheel", ROOT, "--wheel-dir", tmp_path)
    (wheel,) = tmp_path.glob("hwsafe-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"hwsafe/py.typed", "hwsafe/conformance/cases/memory/test_sleep.py"} <= set(names)
    assert all(name.startswith("hwsafe") and "simul" not in name for name in names)

    pip(commands, "install", "--ignore-installed", wheel)
    assert "token 2" in run(commands / "hwsafe", "demo", cwd=tmp_path)

    pip(
        commands,
        "install",
        shutil.copytree(ROOT / "examples" / "packed_backend", tmp_path / "plugin"),
    )
    run(commands / "hwsafe", "conformance", "--report", "report.json", cwd=tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["backend"], report["conforms"]) == ("packed", True)
    assert report["commit"].startswith(run("git", "rev-parse", "HEAD", cwd=ROOT).strip())


def test_an_install_from_git_runs_the_demo(commands, tmp_path):
    pip(commands, "install", "--ignore-installed", f"git+file://{ROOT}")
    assert "token 2" in run(commands / "hwsafe", "demo", cwd=tmp_path)
