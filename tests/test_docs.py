import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_librarys_example_learns_and_resumes(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "library.md").read_text(), re.S)[1]
    twice = f"{example}\nassert engine.steps == 100\ndel report\n{example}\nassert 'report' not in dir()"
    result = subprocess.run([sys.executable, "-c", twice], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    first, second = re.findall(r"mean error (\S+)", result.stdout)
    assert first == second and float(first) < 0.05


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-") for line in re.findall("^#.*", text, re.M)
        ]
        assert not anchor or anchor in headings
