"""Has a setup function called in this process and in each Python process that it launches. It imports no torch.

A setup is named as ``"module:function"``. The variable ``UNSTALL_SETUP`` lists the setups, the newest first, and the
folder ``site`` goes on ``PYTHONPATH``, so that each new process runs its ``sitecustomize``, which reads the list.
That folder should therefore hold no other module.
"""

import functools
import importlib
import os

from unstall._startup.imports import when_imported
from unstall._util import package

_SETUPS_VARIABLE = "UNSTALL_SETUP"
_SETUPS_SEPARATOR = ","
_SITE_FOLDER = os.path.join(package.FOLDER, "_startup", "site")
_scheduled: set[str] = set()


def register_setup(setup: str) -> None:
    """Call `setup` here and in all descendants, once each has imported ``torch.utils.data``.

    It is not called sooner, since a script may set ``OMP_NUM_THREADS`` or ``CUDA_VISIBLE_DEVICES`` before it imports
    torch. A forked process inherits what the call did, and does not repeat it.
    """
    register_for_descendants(setup)
    schedule_setups()


def register_for_descendants(setup: str) -> None:
    """Like `register_setup`, but only for the processes that are launched from here on, and not for this one."""
    _prepend(_SETUPS_VARIABLE, _SETUPS_SEPARATOR, setup)
    _prepend("PYTHONPATH", os.pathsep, _SITE_FOLDER)


def unregister_for_descendants(setup: str) -> None:
    """Undo `register_for_descendants`, for the processes that are launched from here on."""
    _remove(_SETUPS_VARIABLE, _SETUPS_SEPARATOR, setup)
    if _SETUPS_VARIABLE not in os.environ:
        _remove("PYTHONPATH", os.pathsep, _SITE_FOLDER)


def schedule_setups() -> None:
    """Have each setup that the environment lists called once in this process, as soon as torch has been imported."""
    for setup in reversed(_entries(_SETUPS_VARIABLE, _SETUPS_SEPARATOR)):
        if setup not in _scheduled:
            _scheduled.add(setup)
            # torch imports torch.utils.data while it is itself half made, so its own end is the first safe moment.
            when_imported("torch", functools.partial(_call_setup, setup))


def _call_setup(setup: str) -> None:
    module_name, _, function_name = setup.partition(":")
    function = getattr(importlib.import_module(module_name), function_name)
    function()


def _entries(variable: str, separator: str) -> list[str]:
    """The entries of an environment variable that holds a list."""
    value = os.environ.get(variable)
    if not value:
        return []
    return value.split(separator)


def _prepend(variable: str, separator: str, entry: str) -> None:
    """Put an entry first in a variable's list, unless the list has it already."""
    entries = _entries(variable, separator)
    if entry not in entries:
        os.environ[variable] = separator.join([entry, *entries])


def _remove(variable: str, separator: str, entry: str) -> None:
    """Take an entry out of a variable's list, and unset the variable if none is left."""
    remaining = [listed for listed in _entries(variable, separator) if listed != entry]
    if remaining:
        os.environ[variable] = separator.join(remaining)
    else:
        os.environ.pop(variable, None)
