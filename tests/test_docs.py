"""The manual's commands and snippets run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.compatibility.surface import flags
from tests.manual import run_page

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def follow(ranks, tmp_path_factory):
    shared = tmp_path_factory.mktemp("manual")

    def follow(page):
        device = "sim" if 'start("sim")' in page.read_text() else "cpu"  # a process can't lose that device again
        return ranks(1, device).run(run_page, page, shared, tmp_path_factory.mktemp("page"), timeout=230)[0]

    return follow


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_snippets_work(page, follow):
    printed, ran = follow(page)
    if page.name in ("README.md", "recipes.md", "library.md"):
        assert ran >= 2
    if page.name == "library.md":
        assert float(re.search(r"mean error (\S+)", printed)[1]) < 0.05


@pytest.mark.parametrize(
    "block",
    [
        "```\ninstep export folder --stpe 1\n```",
        "```\ninstep report nowhere\n```",
        "<!-- not run: needs eight cards -->\n```\nsrun instep sft ... --procs 8\n```",
        "```python\ninstep.fitt\n```",
    ],
)
def test_a_wrong_page_fails(block, tmp_path):
    page = tmp_path / "wrong.md"
    page.write_text(block)
    (tmp_path / "page").mkdir()
    with pytest.raises(AssertionError, match=r"wrong\.md: (InputError|AttributeError)"):
        run_page(None, page, tmp_path, tmp_path / "page")


def test_the_table_of_other_tools_options_names_only_flags_that_exist():
    rows = [line.split(" | ") for line in (ROOT / "docs/migrating.md").read_text().splitlines() if line[:2] == "| "]
    ours = {flag for cells in rows for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]*", cells[-1])}
    assert len(ours) > 40 and ours <= {flag for own in flags().values() for flag in own}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-") for line in re.findall("^#.*", text, re.M)
        ]
        assert not anchor or anchor in headings
