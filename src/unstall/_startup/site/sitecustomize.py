"""Python runs this as it starts, in each process that a script under ``unstall run`` or ``unstall doctor`` launches.

That may be any Python 3, with or without unstall, so this file keeps to old syntax.
"""

import importlib.util
import os
import sys

_MIN_PYTHON = (3, 10)


def _can_import_this_unstall(site_folder: str) -> bool:
    """Whether ``import unstall`` would work here, and would find the very copy that this file belongs to."""
    if sys.version_info[:2] < _MIN_PYTHON:
        return False
    spec = importlib.util.find_spec("unstall")
    if spec is None or not spec.origin:
        return False
    package_folder = os.path.dirname(os.path.dirname(site_folder))
    return os.path.dirname(os.path.realpath(spec.origin)) == package_folder


def _start() -> None:
    site_folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != site_folder]

    if _can_import_this_unstall(site_folder):
        from unstall._startup import schedule_setups

        schedule_setups()

    # Give way to the sitecustomize that this one hides. If there is none, Python expects the ImportError.
    del sys.modules[__name__]
    importlib.import_module(__name__)


if __name__ == "sitecustomize":
    _start()
