"""Runs a script in this process, as ``python SCRIPT ARGS`` or ``python -m MODULE ARGS`` would."""

import builtins
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from importlib import machinery, util
from types import CodeType, ModuleType
from typing import Any

from unstall._startup import register_setup

INTERRUPTED = -signal.SIGINT  # Python ends by that signal after an uncaught KeyboardInterrupt
_EXIT_STATUS_MASK = 0xFFFFFFFF if os.name == "nt" else 0xFF  # the bits that the system keeps


def run_script(
    script: str | os.PathLike[str], arguments: Sequence[str] = (), setup: str | None = None, is_module: bool = False
) -> int:
    """Run the script to its end, print an uncaught exception as Python would, and return the exit status.

    The script stays ``__main__`` afterwards, for its threads and exit handlers. After Ctrl-C the status is
    `INTERRUPTED`, which the command line turns back into the signal.

    Args:
        setup: A ``"module:function"`` to call here and in each Python process that the script launches,
            as soon as that process has imported ``torch.utils.data``.
        is_module: Whether `script` is the name of a module, and not a path.
    """
    script = os.fspath(script)
    original_pid = os.getpid()
    if is_module:
        sys.argv = ["-m", *arguments]  # as in Python, until the module has been found
        sys.orig_argv = [sys.executable, "-m", script, *arguments]
    else:
        sys.argv = [script, *arguments]
        sys.orig_argv = [sys.executable, *sys.argv]
    if setup is not None:
        register_setup(setup)
    try:
        code, main = _load_module(script) if is_module else _load(script)
        sys.modules["__main__"] = main
        exec(code, vars(main))
        status = 0
    except SystemExit as request:
        status = _requested_status(request.code)
    except BaseException as error:
        _print_uncaught(error)
        status = INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    if os.getpid() != original_pid:  # the script forked, and what our caller does next is not for the child
        sys.exit(status)
    return status


def find_main(path: str) -> machinery.ModuleSpec | None:
    """The ``__main__`` of a folder or a zip file. None for any other file."""
    finder = pkgutil.get_importer(os.path.abspath(path))
    if finder is None:
        return None
    return finder.find_spec("__main__")


def _load(script: str) -> tuple[CodeType, ModuleType]:
    """Return the script's code and its empty module, and give the script its place on ``sys.path``."""
    path = os.path.join(os.getcwd(), script)
    spec = find_main(script)
    if spec is not None:
        return _load_folder_or_zip(path, spec)
    return _load_file(path)


def _load_module(name: str) -> tuple[CodeType, ModuleType]:
    if _sys_path_has_script_entry():
        sys.path[0] = os.getcwd()
    spec = _find_module(name)
    if spec.submodule_search_locations is not None:
        spec = _find_module(f"{name}.__main__")
    main: Any = util.module_from_spec(spec)
    code = main.__loader__.get_code(spec.name)
    if code is None:
        sys.exit(f"unstall: cannot run the module {name!r}: it is not written in Python")
    main.__name__ = "__main__"
    main.__builtins__ = builtins
    sys.argv[0] = spec.origin or name
    return code, main


def _find_module(name: str) -> machinery.ModuleSpec:
    """Import the packages that hold a module, and return its spec."""
    try:
        spec = util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # one of those packages lacks something else
            raise
        spec = None
    if spec is None:
        sys.exit(f"unstall: there is no module named {name!r}")
    return spec


def _load_folder_or_zip(path: str, spec: machinery.ModuleSpec) -> tuple[CodeType, ModuleType]:
    if _sys_path_has_script_entry():
        del sys.path[:1]
    sys.path.insert(0, path)
    main: Any = util.module_from_spec(spec)
    main.__builtins__ = builtins
    return main.__loader__.get_code("__main__"), main


def _load_file(path: str) -> tuple[CodeType, ModuleType]:
    if _sys_path_has_script_entry():
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    is_compiled = path.endswith(".pyc")
    loader_class = machinery.SourcelessFileLoader if is_compiled else machinery.SourceFileLoader
    main: Any = ModuleType("__main__")
    vars(main).update(__file__=path, __cached__=None, __loader__=loader_class("__main__", path))
    main.__builtins__ = builtins
    if is_compiled:
        return main.__loader__.get_code("__main__"), main
    with open(path, "rb") as file:  # the loader would leave a __pycache__ beside the script
        return compile(file.read(), path, "exec", dont_inherit=True), main


def _sys_path_has_script_entry() -> bool:
    """Whether Python has put an entry for the running program first on ``sys.path``. ``-I`` and ``-P`` prevent it."""
    return not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))


def _requested_status(code: object) -> int:
    """The status that ``sys.exit(code)`` would end the process with. As in Python, a code that is text is printed."""
    if code is None:
        return 0
    if isinstance(code, int):
        return code & _EXIT_STATUS_MASK
    print(code, file=sys.stderr)
    return 1


def _print_uncaught(error: BaseException) -> None:
    """Pass an exception to ``sys.excepthook``, without this module's frames at the top of its traceback."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    sys.last_type = type(error)
    sys.last_value = error
    sys.last_traceback = trace
    sys.excepthook(type(error), error.with_traceback(trace), trace)
