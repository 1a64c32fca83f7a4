"""The manual's links lead somewhere, and its map of the source is whole."""

import re

import pytest

from paths import ROOT

README = ROOT / "README.md"
PAGES = sorted(ROOT.glob("docs/**/*.md"))


def links_in(page):
    """Each is a file, and an anchor that may be empty."""
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in links_in(page):
        assert file.exists()
        assert not anchor or anchor in anchors_in(file)


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES} <= {file for file, _ in links_in(README)}


def test_the_design_page_names_every_part_of_the_source():
    design = (ROOT / "docs" / "internals" / "design.md").read_text()
    parts = [path.stem for path in (ROOT / "src" / "unstall").iterdir() if not path.stem.startswith(("__", "py"))]
    assert [part for part in parts if f"`{part}`" not in design] == []
