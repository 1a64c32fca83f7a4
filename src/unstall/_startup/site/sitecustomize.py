"""Python runs this as it starts, in each process that a script under ``unstall run`` or ``unstall doctor`` launches.

That may be any Python 3, with or without unstall, so this file keeps to old syntax.
"""

import importlib.util
import os
import sys


def _start() -> None:
    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]

    spec = importlib.util.find_spec("unstall") if sys.version_info[:2] >= (3, 10) else None
    own_package = os.path.dirname(os.path.dirname(folder))
    if spec and spec.origin and os.path.dirname(os.path.realpath(spec.origin)) == own_package:
        from unstall._startup import arm

        arm()

    # Give way to the sitecustomize that this one hides. If there is none, Python expects the ImportError.
    del sys.modules[__name__]
    importlib.import_module(__name__)


if __name__ == "sitecustomize":
    _start()
