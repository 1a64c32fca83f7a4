"""Have a setup function called in this process and in each Python process that it launches.

The folder ``site`` goes on ``PYTHONPATH``, for the sake of its ``sitecustomize``, so it should hold no other module.
"""

import functools
import importlib
import os

from unstall._startup.imports import when_imported
from unstall._util import package

_SETUPS = "UNSTALL_SETUP"
_FOLDER = os.path.join(package.FOLDER, "_startup", "site")
_armed: set[str] = set()


def arrange(setup: str) -> None:
    """Call `setup`, a ``"module:function"``, here and in all descendants, once each has imported ``torch.utils.data``.

    Not sooner, since a script may set ``OMP_NUM_THREADS`` or ``CUDA_VISIBLE_DEVICES`` before it imports torch.
    A forked process inherits what the call did, and does not repeat it.
    """
    pass_on(setup)
    arm()


def pass_on(setup: str) -> None:
    """Like `arrange`, for descendants only."""
    _add(_SETUPS, ",", setup)
    _add("PYTHONPATH", os.pathsep, _FOLDER)


def withdraw(setup: str) -> None:
    """Undo `pass_on`, for the processes that are launched from now on."""
    _remove(_SETUPS, ",", setup)
    if _SETUPS not in os.environ:
        _remove("PYTHONPATH", os.pathsep, _FOLDER)


def arm() -> None:
    """Prepare the calls that the environment asks for."""
    for setup in reversed(_entries(_SETUPS, ",")):
        if setup not in _armed:
            _armed.add(setup)
            # torch imports torch.utils.data while it is itself half made, so its own end is the first safe moment.
            when_imported("torch", functools.partial(_call, setup))


def _entries(variable: str, separator: str) -> list[str]:
    value = os.environ.get(variable)
    return value.split(separator) if value else []


def _add(variable: str, separator: str, entry: str) -> None:
    if entry not in (entries := _entries(variable, separator)):
        os.environ[variable] = separator.join([entry, *entries])


def _remove(variable: str, separator: str, entry: str) -> None:
    if others := [other for other in _entries(variable, separator) if other != entry]:
        os.environ[variable] = separator.join(others)
    else:
        os.environ.pop(variable, None)


def _call(setup: str) -> None:
    module, _, function = setup.partition(":")
    getattr(importlib.import_module(module), function)()
