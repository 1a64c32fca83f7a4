"""Have a setup function called in this process and in each Python process that it launches.

This folder goes on ``PYTHONPATH``, for the sake of its ``sitecustomize``, so it should hold no other module.
"""

import functools
import importlib
import os

from unstall._imports import when_imported

_SETUPS = "UNSTALL_SETUP"
_FOLDER = os.path.dirname(os.path.abspath(__file__))
_armed: set[str] = set()


def arrange(setup: str) -> None:
    """Call `setup`, a ``"module:function"``, here and in all descendants, once each has imported ``torch.utils.data``.

    Not sooner, since a script may set ``OMP_NUM_THREADS`` or ``CUDA_VISIBLE_DEVICES`` before it imports torch.
    A forked process inherits what the call did, and does not repeat it.
    """
    os.environ[_SETUPS] = ",".join(dict.fromkeys([*_setups(), setup]))
    path = os.environ.get("PYTHONPATH", "")
    if _FOLDER not in path.split(os.pathsep):
        os.environ["PYTHONPATH"] = _FOLDER + os.pathsep + path if path else _FOLDER
    arm()


def arm() -> None:
    """Prepare the calls that the environment asks for."""
    for setup in _setups():
        if setup not in _armed:
            _armed.add(setup)
            # torch imports torch.utils.data while it is itself half made, so its own end is the first safe moment.
            when_imported("torch", functools.partial(_call, setup))


def _setups() -> list[str]:
    return [setup for setup in os.environ.get(_SETUPS, "").split(",") if setup]


def _call(setup: str) -> None:
    module, _, function = setup.partition(":")
    getattr(importlib.import_module(module), function)()
