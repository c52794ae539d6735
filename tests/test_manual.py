"""The manual's examples run, its links lead somewhere, and its reference is what the code gives."""

import re
import runpy
import shlex

import pytest

from tests.support.daemon import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
ALL_BLOCKS_RUN = ("README.md", "start.md", "envs.md")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_first_example_runs(daemon, page, tmp_path):
    examples = blocks(page, "python")[: None if page.name in ALL_BLOCKS_RUN else 1]
    daemon.python(f"import os; os.chdir({str(tmp_path)!r})\n" + "\n".join(examples), XDG_STATE_HOME=str(tmp_path))


def test_the_operators_first_commands_run(daemon):
    serve, *commands = blocks(ROOT / "docs/operating.md", "sh")[0].splitlines()
    assert serve == "simd serve &"
    assert [daemon.cli(*shlex.split(command)[1:]).returncode for command in commands] == [0, 0, 0]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", page.read_text("utf-8"))
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [(path.name, one) for path, one in targets if not path.exists() or (one and one not in anchors(path))] == []


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/write-reference"))
    assert script["page"]() == script["PAGE"].read_text("utf-8"), "run `make reference`"
