"""Code in the manual that is followed by its output is run."""

import re

import pytest

from paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    example
    for page in PAGES
    for example in re.findall(r"```python\n([^`]*)```\n\n```text\n([^`]*)```", page.read_text())
]


@pytest.mark.parametrize(("source", "output"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_prints_what_the_page_shows(run, source, output):
    done = run(source, PYTHONWARNINGS="ignore:This DataLoader will create")
    assert done.stdout + done.stderr == output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
