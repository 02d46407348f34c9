"""Public bugs are found, their fixed forms are not, and a finding says where and what to do."""

import linecache
from contextlib import suppress

import pytest
import torch

import hwsafe
from benchmarks.bugs import BUGS

FIXES = [(name, fix) for name, bug in BUGS.items() for fix in bug.fixes]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", BUGS)
def test_a_bug_raises(name, mode, gpu):
    bug = BUGS[name]
    with pytest.raises(hwsafe.SanitizerError, match=f"^{bug.kind}: "), hwsafe.sanitize(), mode():
        bug.run(gpu, None)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("name", "fix"), FIXES)
def test_a_fixed_form_is_clean_and_right(name, fix, mode, gpu):
    if (fix, BUGS[name].kind, gpu.device.type) == ("hwsafe", "freed-in-use", "cpu"):
        pytest.skip("stream_keepalive does nothing for a CPU tensor")
    with hwsafe.sanitize(), mode():
        assert BUGS[name].run(gpu, fix) == BUGS[name].right


@pytest.mark.parametrize(
    ("name", "call", "lines"),
    [
        (
            "sampling noise recycled",
            "stream_keepalive",
            {"allocated": "torch.ones", "used": "/ noise", "freed": "del", "reused": "torch.full"},
        ),
        ("pinned buffer rewritten", "Staging", {"uploaded": "copy_", "written": "fill_"}),
        ("second plan, through NumPy", "Staging", {"uploaded": "copy_"}),
        ("embedding of -1", "masked_gather", {"used": "F.embedding"}),
        ("repeats disagree", "masked_repeat", {"used": "repeat_interleave"}),
        (
            "stale recurrent state",
            "scrub_on_wake",
            {"allocated": "empty", "slept": "sleep", "woken": "wake", "read": "0.5"},
        ),
    ],
)
def test_a_finding_names_the_lines_and_the_fix_once(name, call, lines, gpu):
    with hwsafe.sanitize(collect=True) as report:
        for _ in range(3):
            with suppress(hwsafe.SanitizerError):
                BUGS[name].run(gpu, None)
    (finding,) = report.findings
    assert finding.count == 3
    assert f"hwsafe.{call}" in finding.fix
    for role, text in lines.items():
        site = finding.sites[role]
        assert text in linecache.getline(site.file, site.line)
    if finding.kind == "freed-in-use":
        assert finding.streams["used"] == "the default stream" != finding.streams["allocated"]
    assert (finding.region == "recurrent state") == ("recurrent" in name)
