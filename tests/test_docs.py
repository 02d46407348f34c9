"""The docs' examples run, their links lead somewhere, and their tables are current."""

import re
import runpy
import tomllib
from pathlib import Path

import pytest

from hwsafe.config.schema import SETTINGS
from hwsafe.config.sources import from_file
from hwsafe.conformance.report import REPORT_VERSION
from hwsafe.decode.fields import KINDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_examples_run(page):
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), {})


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^):#]+)[)#]", page.read_text())
    ]
    assert [link for page, link in links if not (page.parent / link).exists()] == []
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= {
        link for page, link in links if page == PAGES[0]
    }


def test_the_example_configuration_is_valid(tmp_path):
    (text,) = blocks(ROOT / "docs/configuration.md", "toml")
    (path := tmp_path / "hwsafe.toml").write_text(text)
    assert (
        from_file(str(path)).values_for("kv_cache")["scrub"]
        == tomllib.loads(text)["regions"]["kv_cache"]["scrub"]
    )


@pytest.mark.parametrize(("page", "names"), [("configuration", SETTINGS), ("decode", KINDS)])
def test_every_name_is_documented(page, names):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_support_table_is_that_of_the_reports():
    support = runpy.run_path(str(ROOT / "docs/support.py"))
    reports = support["load_reports"]().values()
    assert (ROOT / "docs/support.md").read_text() == support["page"]()
    assert {report["version"] for report in reports} == {REPORT_VERSION}
    assert len({report["parity_digest"] for report in reports if "parity_digest" in report}) == 1
