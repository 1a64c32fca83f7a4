"""Whose code a function or class is, and which globals it names."""

import contextlib
import dis
import functools
import importlib.util
import os
import site
import sys
import sysconfig
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from unstall._util.package import package_of

_INSTALLED = tuple(
    os.path.join(os.path.normcase(folder), "")
    for folder in {sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), *site.getsitepackages()}
    if folder != sys.prefix
)
# Their classes are taken as constant. Those of other libraries may have attributes that users set.
_FOUNDATIONS = frozenset({"torch", "numpy", "unstall", "typing_extensions"}) | sys.stdlib_module_names


def is_foundation(module: object) -> bool:
    package = package_of(module)
    return package in _FOUNDATIONS and not _shadows_standard_library(package)


@functools.cache
def _shadows_standard_library(package: str) -> bool:
    """True for a user's own ``code.py`` or ``dataclasses.py``."""
    if package not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return isinstance(file, str) and not file.startswith((sys.base_prefix, sys.base_exec_prefix))


def is_own(module: object) -> bool:
    """Whether a module, by name, is the user's and not an installed library's."""
    if module in ("__main__", "__mp_main__"):
        return True
    if not isinstance(module, str) or is_foundation(module):
        return False
    file = vars(sys.modules[module]).get("__file__") if hasattr(sys.modules.get(module), "__dict__") else None
    return not (isinstance(file, str) and _is_installed(file))


@functools.cache
def _is_installed(file: str) -> bool:
    file = os.path.normcase(file)
    return file.startswith(_INSTALLED) or f"site-packages{os.sep}" in file or f"dist-packages{os.sep}" in file


class Names(NamedTuple):
    globals: tuple[str, ...]
    paths: tuple[tuple[str, ...], ...]  # each use of a global, with the attributes that are taken from it
    imports: tuple[tuple[str, str], ...]  # a module, with dots if it is relative; and the name taken from it, or ""
    all: tuple[str, ...]  # attributes too
    instructions: int


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Read from the instructions: ``co_names`` alone would take ``self.labels`` for the global ``labels``."""
    found: tuple[set[Any], ...] = set(), set(), set(), set(code.co_names)
    used, paths, imports, everything = found
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        if step.opname.endswith(("_GLOBAL", "_GLOBALS", "LOAD_NAME")):
            end = place + 1
            while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                end += 1
            used.add(step.argval)
            paths.add(tuple(one.argval for one in steps[place:end]))
        elif step.opname == "IMPORT_NAME":
            level, members = steps[place - 2].argval, steps[place - 1].argval
            imports.update(("." * level + step.argval, member) for member in members or [""])
            if not members:  # `import a.b` binds `a`
                imports.add((step.argval.partition(".")[0], ""))
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    for names in inner:
        used.update(names.globals)
        paths.update(names.paths)
        imports.update(names.imports)
        everything.update(names.all)
    instructions = len(steps) + sum(names.instructions for names in inner)
    return Names(
        tuple(sorted(used)), tuple(sorted(paths)), tuple(sorted(imports)), tuple(sorted(everything)), instructions
    )


def imported_modules(names: Names, package: str | None) -> list[tuple[ModuleType, str]]:
    """Those of a function's own imports that have been loaded, each with the name that is taken from it."""
    modules = []
    for name, member in names.imports:
        with contextlib.suppress(ImportError, KeyError):
            modules.append((sys.modules[importlib.util.resolve_name(name, package)], member))
    return modules
