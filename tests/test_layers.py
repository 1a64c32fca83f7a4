"""Imports point one way, down the table in docs/design.md."""

import ast
import pathlib
import re

ROOT = pathlib.Path(__file__).parent.parent
SOURCE = ROOT / "src" / "unstall"
ROWS = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs" / "design.md").read_text(), re.MULTILINE)
LAYERS = [name for row in ROWS for name in re.findall(r"`(\w+)`", row)]


def imported_by(file):
    """Imports inside functions are left out: they reach the doctor and the trainers only when asked to."""
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.module == "unstall":
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("unstall."):
            yield node.module.split(".")[1]


def test_the_table_lists_every_part():
    parts = {path.stem for path in SOURCE.iterdir() if not path.stem.startswith(("__", "py"))}
    assert sorted(LAYERS) == sorted(parts)


def test_imports_point_down():
    upward = [
        (str(file.relative_to(SOURCE)), name)
        for file in SOURCE.rglob("*.py")
        if (own := file.relative_to(SOURCE).parts[0].removesuffix(".py")) in LAYERS
        for name in imported_by(file)
        if LAYERS.index(name) < LAYERS.index(own)
    ]
    assert upward == []
