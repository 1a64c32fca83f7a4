"""The shape of the source: imports point one way, and no two classes share a name."""

import ast
import collections
import pathlib

import unstall

SOURCE = pathlib.Path(unstall.__file__).parent

# A module may import from its own layer and from those after it. It belongs to the longest name that it begins with.
LAYERS = [
    "_cli",
    "_demo",
    "_doctor.command",
    "integrations",
    "_prefetch",
    "_loader",
    "_shard",
    "integrations._hooks",
    "_doctor",
    "_datasets",
    "_iterator",
    "_executor",
    "_pool",
    "_worker",
    "_doctor.recording",
    "_doctor.formatting",
    "_sampling",
    "_inspect",
    "_transport",
    "_ranks",
    "_rng",
    "_config",
    "_errors",
    "_system",
    "_torch",
    "_startup",
    "_util",
    "_old_paths",
]


def name_of(file):
    return ".".join(file.relative_to(SOURCE).with_suffix("").parts)


def layer_of(module):
    layers = [layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")]
    return max(layers, key=len, default=None)


def nodes_of(file):
    return ast.walk(ast.parse(file.read_text()))


def imported_by(file):
    """Imports inside functions count too, and those for the type checker alone."""
    for node in nodes_of(file):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "unstall":
            yield from (f"{node.module}.{alias.name}".removeprefix("unstall.") for alias in node.names)


def test_every_module_has_a_layer():
    outside = [name_of(file) for file in SOURCE.rglob("*.py") if layer_of(name_of(file)) is None]
    assert sorted(outside) == ["__init__", "__main__"]


def test_imports_point_one_way():
    upward = []
    for file in SOURCE.rglob("*.py"):
        if own := layer_of(name_of(file)):
            allowed = LAYERS[LAYERS.index(own) :]
            upward += [(name_of(file), name) for name in imported_by(file) if layer_of(name) not in allowed]
    assert upward == []


def test_no_two_classes_share_a_name():
    classes = [node for file in SOURCE.rglob("*.py") for node in nodes_of(file) if isinstance(node, ast.ClassDef)]
    counts = collections.Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []
