"""The messages between a trainer and its actors may change with any release, so both must run the same one."""

import importlib.metadata

try:
    VERSION = importlib.metadata.version("unstall")
except importlib.metadata.PackageNotFoundError:  # a copy of the source, such as py_modules makes
    VERSION = ""
