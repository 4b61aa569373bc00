"""The manual's commands and snippets run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.manual import run_page

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
AT_LEAST = {"README.md": 2, "docs/recipes.md": 2, "docs/library.md": 2}
AT_LEAST |= {"docs/guides/spreadsheet.md": 4, "docs/guides/tool-calling.md": 6, "docs/guides/gpus.md": 3}
"""The commands and snippets that must really run."""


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
    assert ran >= AT_LEAST.get(str(page.relative_to(ROOT)), 0)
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


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        lines = re.findall("^#.*", linked.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-") for line in lines
        ]


@pytest.mark.parametrize("term", ["QLoRA", "ZeRO", "RLHF", "gradient accumulation", "packing", "function calling"])
def test_the_index_leads_to_a_page_with_the_term_in_a_heading(term):
    page = re.search(rf"\[{term}\]\(([^)#]+)", (ROOT / "docs/index.md").read_text())[1]
    assert re.search(rf"^#+ .*\b{term}\b", (ROOT / "docs" / page).read_text(), re.M | re.I)
