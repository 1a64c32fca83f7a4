"""Reads from a command line what is to be run: a script, a module or a console program."""

import argparse
import os
import shutil
import sys
import sysconfig
from typing import Any

from unstall._startup.script import find_main

_HEAD_BYTES = 1024  # of a program. They hold the lines that name its interpreter


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    """Add ``[-m] SCRIPT [ARGS]``, as ``options.is_module``, ``options.script`` and ``options.arguments``.

    All that follows SCRIPT is its own.
    """
    parser.add_argument("-m", action="store_true", dest="is_module", help="SCRIPT names a module, as with python -m")
    parser.add_argument(
        "script",
        nargs=argparse.PARSER,
        action=_StoreScriptAndArguments,
        metavar="SCRIPT",
        help="a Python script or a console program, and its arguments",
    )


class _NotRunnableError(Exception):
    """Its text says why."""


class _StoreScriptAndArguments(argparse.Action):
    """Splits one positional argument into the script and its arguments. Two would lose a ``--`` after the script."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, option: Any = None) -> None:
        if values[0] == "--":
            values = values[1:]
        name, *namespace.arguments = values
        try:
            namespace.script = _checked_module(name) if namespace.is_module else _path_of(name, parser.prog)
        except _NotRunnableError as error:
            parser.error(f"cannot run {name!r}: {error}")


def _checked_module(name: str) -> str:
    if name.endswith(".py") or os.sep in name or not all(name.split(".")):
        raise _NotRunnableError("-m takes the name of a module, such as package.train. For a file, leave out -m")
    return name


def _path_of(name: str, command: str) -> str:
    """Return the path of a script, or else of the console program that has this name."""
    is_plain_folder = os.path.isdir(name) and find_main(name) is None
    if os.path.exists(name) and not is_plain_folder:
        if not os.access(name, os.R_OK):
            raise _NotRunnableError("permission denied")
        return name
    # This Python's own programs come first, since PATH may lead to a shell script that stands for one.
    program = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if program is not None:
        return _checked_program(program, command)
    if is_plain_folder:
        raise _NotRunnableError("it is a folder with no __main__.py")
    raise _NotRunnableError("there is no such file or program")


def _checked_program(path: str, command: str) -> str:
    if find_main(path) is not None:  # on Windows, a console program is a zip file behind a launcher
        return path
    with open(path, "rb") as file:
        head = os.fsdecode(file.read(_HEAD_BYTES))
    first_line, _, rest = head.partition("\n")
    if first_line == "#!/bin/sh" and rest.startswith("'''exec'"):  # pip's form for a long path
        first_line = "#!" + rest.partition("\n")[0]
    if os.path.basename(path).startswith("python"):
        raise _NotRunnableError(f"it is Python itself. Leave it out, as in `{command} train.py`")
    if not first_line.startswith("#!") or "python" not in first_line.lower():
        raise _NotRunnableError(
            f"it is a program that is not written in Python. Name the Python script alone, or let the program start "
            f"unstall, as in `srun {command} train.py`"
        )
    is_of_this_python = os.path.dirname(sys.executable) in first_line or "/env " in first_line
    if not is_of_this_python and not os.path.samefile(os.path.dirname(path), sysconfig.get_path("scripts")):
        raise _NotRunnableError(f"{path} belongs to another Python. Install unstall there, and use that command")
    return path
