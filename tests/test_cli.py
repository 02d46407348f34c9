import json
import os
import subprocess
import sys

import pytest

import hwsafe
from hwsafe.cli import main


def test_info_gives_each_setting_with_its_source(capsys, monkeypatch):
    monkeypatch.setenv("HWSAFE_SCRUB", "kv=poison")
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["backend"] == hwsafe.backend().name
    assert facts["backends"][facts["backend"]]["driver"]
    assert all(one["usable"] != bool(one["reason"]) for one in facts["backends"].values())
    assert facts["settings"]["scrub"] == {"value": "zero", "source": "default"}
    assert facts["regions"] == {"kv": {"scrub": {"value": "poison", "source": "HWSAFE_SCRUB"}}}


def test_users_text_stays_text(capsys, monkeypatch):
    monkeypatch.setenv("HWSAFE_SCRUB", "[red]kv[/]\x1b[2j=poison")
    assert main(["info"]) == 0
    assert r"[red]kv[/]\x1b[2j" in capsys.readouterr().out


def test_info_reports_a_bad_setting_with_the_rest(capsys, monkeypatch):
    monkeypatch.setenv("HWSAFE_SCRUB", "ones")
    assert main(["info"]) == 2
    output = capsys.readouterr()
    assert "selected" in output.out
    assert "HWSAFE_SCRUB: scrub is 'ones'" in output.err


@pytest.mark.parametrize("scrub", ["zero", "poison"])
def test_the_demo_shows_each_bug_and_its_cure(scrub, capsys, monkeypatch):
    monkeypatch.setenv("HWSAFE_SCRUB", scrub)
    assert main(["demo"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    race = "10 of 10" if "streams" in hwsafe.backend().capabilities else "cannot occur"
    for seen in ("NaN logits, token 0", "token 2", race, "[4, 4]", "[0, 0]", "invalid", "70, 0]"):
        assert seen in output
    assert hwsafe.regions() == []


def test_an_unknown_backend_is_an_error_and_no_traceback():
    done = subprocess.run(
        [sys.executable, "-m", "hwsafe", "demo"],
        env={**os.environ, "HWSAFE_BACKEND": "tpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert done.stderr.startswith("hwsafe: HWSAFE_BACKEND is 'tpu' but must be one of")
