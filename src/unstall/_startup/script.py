"""Run a script in this process, as ``python SCRIPT ARGS`` would."""

import argparse
import builtins
import os
import pkgutil
import shutil
import signal
import sys
from collections.abc import Sequence
from importlib import machinery, util
from types import CodeType, ModuleType
from typing import Any

from unstall._startup import arrange

INTERRUPTED = -signal.SIGINT  # Python ends by that signal after an uncaught KeyboardInterrupt


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    """Add ``SCRIPT [ARGS]``, as ``options.script`` and ``options.arguments``. All that follows SCRIPT is its own."""
    parser.add_argument(
        "script", nargs=argparse.PARSER, action=_Split, metavar="SCRIPT", help="a Python script, and its arguments"
    )


class _Split(argparse.Action):
    """Two positional arguments would lose a ``--`` that follows the script."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, option: Any = None) -> None:
        script, *namespace.arguments = values[1:] if values[0] == "--" else values
        if not os.path.exists(script) and shutil.which(script):
            parser.error(
                f"cannot run {script!r}: it is a program, not a Python script. Name the script alone, "
                f"or let the program start unstall, as in `torchrun -m {parser.prog} train.py`"
            )
        if not os.path.exists(script):
            parser.error(f"cannot run {script!r}: there is no such file")
        if not os.access(script, os.R_OK):
            parser.error(f"cannot run {script!r}: permission denied")
        if os.path.isdir(script) and _find_main(script) is None:
            parser.error(f"cannot run {script!r}: it is a folder with no __main__.py")
        namespace.script = script


def run_script(script: str | os.PathLike[str], arguments: Sequence[str] = (), setup: str | None = None) -> int:
    """Run the script to its end, print an uncaught exception as Python would, and return the exit status.

    The script stays ``__main__`` afterwards, for its threads and exit handlers. After Ctrl-C the status is
    `INTERRUPTED`, which the command line turns back into the signal.

    Args:
        setup: A ``"module:function"`` to call here and in each Python process that the script launches,
            as soon as that process has imported ``torch.utils.data``.
    """
    script, process = os.fspath(script), os.getpid()
    sys.argv = [script, *arguments]
    sys.orig_argv = [sys.executable, *sys.argv]
    if setup is not None:
        arrange(setup)
    try:
        code, main = _load(script)
        sys.modules["__main__"] = main
        exec(code, vars(main))
        status = 0
    except SystemExit as request:
        status = _requested_status(request.code)
    except BaseException as error:
        _print_uncaught(error)
        status = INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    if os.getpid() != process:  # the script forked, and what our caller does next is not for the child
        sys.exit(status)
    return status


def _find_main(path: str) -> machinery.ModuleSpec | None:
    """The ``__main__`` of a folder or a zip file."""
    finder = pkgutil.get_importer(os.path.abspath(path))
    return None if finder is None else finder.find_spec("__main__")


def _load(script: str) -> tuple[CodeType, ModuleType]:
    """The script's code and its empty module. Also gives the script its place on ``sys.path``."""
    path = os.path.join(os.getcwd(), script)
    has_first_entry = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    main: Any
    if (spec := _find_main(script)) is not None:
        sys.path[:has_first_entry] = [path]
        main = util.module_from_spec(spec)
    else:
        if has_first_entry:
            sys.path[0] = os.path.dirname(os.path.realpath(path))
        main = ModuleType("__main__")
        loader = machinery.SourcelessFileLoader if path.endswith(".pyc") else machinery.SourceFileLoader
        vars(main).update(__file__=path, __cached__=None, __loader__=loader("__main__", path))
    main.__builtins__ = builtins
    if spec is not None or path.endswith(".pyc"):
        return main.__loader__.get_code("__main__"), main
    with open(path, "rb") as file:  # the loader would leave a __pycache__ beside the script
        return compile(file.read(), path, "exec", dont_inherit=True), main


def _requested_status(code: object) -> int:
    if code is None:
        return 0
    if isinstance(code, int):
        return code & (0xFFFFFFFF if os.name == "nt" else 0xFF)
    print(code, file=sys.stderr)
    return 1


def _print_uncaught(error: BaseException) -> None:
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, trace
    sys.excepthook(type(error), error.with_traceback(trace), trace)
