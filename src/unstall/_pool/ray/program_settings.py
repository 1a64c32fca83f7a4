"""Gives an actor the environment variables, working directory and default dtype that the user's program has set."""

import contextlib
import os
from typing import NamedTuple

import psutil
import ray
import torch

# These describe the main process's machine, or its place in the cluster, and so are never sent.
_LOCAL_VARIABLES = ("HOME", "HOSTNAME", "PWD", "TMPDIR")
_LOCAL_SUFFIXES = ("PATH", "_VISIBLE_DEVICES")
_LOCAL_PREFIX = "RAY_"

_VARIABLES_AT_IMPORT = dict(os.environ)


class ProgramSettings(NamedTuple):
    """What the user's program has set up around the dataset, and what a local worker would inherit."""

    variables: dict[str, str | None]  # those that the program has changed; None for one that it has removed
    working_directory: str | None
    default_dtype: torch.dtype

    @classmethod
    def capture(cls) -> "ProgramSettings":
        """Read the main process's settings.

        The variables that it was started with are its machine's, and may be secrets, so they are left out.
        """
        initial = _initial_variables()
        variables = {}
        for name in {*initial, *os.environ}:
            value = os.environ.get(name)
            if value != initial.get(name) and not _is_local(name):
                variables[name] = value
        try:
            working_directory = os.getcwd()
        except OSError:
            working_directory = None
        return cls(variables, working_directory, torch.get_default_dtype())

    def withheld_variables(self) -> set[str]:
        """In the main process: the variables that are not sent only because it was started with them."""
        return {name for name in os.environ if name not in self.variables and not _is_local(name)}

    def apply(self) -> None:
        """In the actor: take on these settings, except where its ``runtime_env`` says otherwise."""
        runtime_env = ray.get_runtime_context().runtime_env
        for name, value in self.variables.items():
            if name in runtime_env.get("env_vars", {}):
                continue
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if self.working_directory is not None and not runtime_env.get("working_dir"):
            with contextlib.suppress(OSError):
                os.chdir(self.working_directory)
        torch.set_default_dtype(self.default_dtype)


def _initial_variables() -> dict[str, str]:
    """The variables that this process was started with, or failing that, those it had when it imported this module."""
    variables: dict[str, str] = {}
    with contextlib.suppress(psutil.Error):
        variables = psutil.Process().environ()
    if "PATH" not in variables:  # a new process title can overwrite them
        return _VARIABLES_AT_IMPORT
    return variables


def _is_local(variable: str) -> bool:
    return variable in _LOCAL_VARIABLES or variable.endswith(_LOCAL_SUFFIXES) or variable.startswith(_LOCAL_PREFIX)
