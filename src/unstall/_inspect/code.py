"""Reads from a function's bytecode which globals, attributes and modules it uses. It imports no torch or NumPy."""

import contextlib
import dis
import functools
import importlib.util
import sys
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from unstall._inspect.ownership import is_core_module


class LocalImport(NamedTuple):
    """An import statement inside a function, or one name of it."""

    module: str  # begins with dots if it is relative
    member: str  # the name that is taken from the module, or "" for the module itself


class CodeNames(NamedTuple):
    """The names that a function uses, with those of the functions and classes inside it. Each tuple is sorted."""

    globals: tuple[str, ...]
    paths: tuple[tuple[str, ...], ...]  # each use of a global, followed by the attributes that are taken from it
    imports: tuple[LocalImport, ...]
    all: tuple[str, ...]  # attributes too
    instructions: int  # how many were read


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> CodeNames:
    """The names that a code object uses.

    They are read from the instructions, since ``co_names`` alone would take ``self.labels`` for the global ``labels``.
    """
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    paths: set[tuple[str, ...]] = set()
    imports: set[LocalImport] = set()
    for position, instruction in enumerate(instructions):
        if instruction.opname.endswith(("_GLOBAL", "_GLOBALS", "LOAD_NAME")):
            paths.add(_path_at(instructions, position))
        elif instruction.opname == "IMPORT_NAME":
            imports.update(_imports_at(instructions, position))

    all_names = set(code.co_names)
    instruction_count = len(instructions)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested = names_in(constant)
            paths.update(nested.paths)
            imports.update(nested.imports)
            all_names.update(nested.all)
            instruction_count += nested.instructions

    return CodeNames(
        globals=tuple(sorted({path[0] for path in paths})),
        paths=tuple(sorted(paths)),
        imports=tuple(sorted(imports)),
        all=tuple(sorted(all_names)),
        instructions=instruction_count,
    )


def imported_modules(names: CodeNames, package: str | None) -> list[tuple[ModuleType, str]]:
    """Those of a function's local imports that have been loaded, each with the name that is taken from it.

    Relative imports start from `package`. Nothing is imported here.
    """
    modules = []
    for name, member in names.imports:
        with contextlib.suppress(ImportError, KeyError):
            module = sys.modules[importlib.util.resolve_name(name, package)]
            modules.append((module, member))
    return modules


def assigned_attributes(cls: type) -> set[str]:
    """The attributes that a class's methods may assign to after its constructor. It may do so only now and then."""
    names: set[str] = set()
    for base in cls.__mro__:
        if is_core_module(base.__module__):
            continue
        for name, method in vars(base).items():
            if type(method) is FunctionType and name not in ("__init__", "__setstate__"):
                names |= _assigned_by(method.__code__)
    return names


@functools.lru_cache(maxsize=4096)
def _assigned_by(code: CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR")


def _path_at(instructions: list[dis.Instruction], start: int) -> tuple[str, ...]:
    """The global that one instruction names, and the attributes that the next ones take from it."""
    end = start + 1
    while instructions[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        end += 1
    return tuple(instruction.argval for instruction in instructions[start:end])


def _imports_at(instructions: list[dis.Instruction], position: int) -> list[LocalImport]:
    """What one ``IMPORT_NAME`` imports. The two instructions before it load its arguments."""
    name = instructions[position].argval
    level = instructions[position - 2].argval
    members = instructions[position - 1].argval
    module = "." * level + name
    if members:
        return [LocalImport(module, member) for member in members]
    top_level = name.partition(".")[0]  # `import a.b` binds `a`
    return [LocalImport(module, ""), LocalImport(top_level, "")]
