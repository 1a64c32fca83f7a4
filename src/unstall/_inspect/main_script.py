"""Which of the main script's classes and functions a spawned worker gets when it imports the script again."""

import ast
import functools
import sys
from pathlib import Path
from typing import Any


def is_defined_on_import(definition: Any) -> bool:
    """Whether importing the main script again defines this class or function, under the same name.

    That is not so in a notebook, or under the ``__main__`` guard.
    """
    main = sys.modules["__main__"]
    module_name = getattr(getattr(main, "__spec__", None), "name", "")
    if module_name.rpartition(".")[2] == "__main__":  # multiprocessing does not import a ``__main__.py`` again
        return False
    path = definition.__qualname__.split(".")
    value: Any = main
    for name in path:
        value = getattr(value, name, None)
    if value is not definition:
        return False
    return path[0] in _unguarded_names(getattr(main, "__file__", None))


@functools.cache
def _unguarded_names(file: str | None) -> frozenset[str]:
    """The globals that a script binds outside its ``__main__`` guard, less those that it defines again under it.

    There are none if its source cannot be read.
    """
    try:
        tree = ast.parse(Path(file or "").read_bytes())
    except (OSError, SyntaxError, ValueError):
        return frozenset()
    names: set[str] = set()
    guarded: set[str] = set()
    pending: list[ast.AST] = list(tree.body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):
            guarded |= {child.name for child in node.body if isinstance(child, ast.FunctionDef | ast.ClassDef)}
        else:
            pending += ast.iter_child_nodes(node)
    return frozenset(names - guarded)
