"""Code in the manual that is followed by its output is run."""

import re

import pytest

from paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = [
    example
    for page in PAGES
    for example in re.findall(r"```python\n([^`]*)```\n\n```text\n([^`]*)```", page.read_text())
]


@pytest.mark.parametrize(("source", "output"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_prints_what_the_page_shows(run, source, output):
    done = run(source, PYTHONWARNINGS="ignore:This DataLoader will create")
    assert done.stdout + done.stderr == output
