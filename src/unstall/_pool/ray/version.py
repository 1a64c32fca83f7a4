"""unstall's version, which the main process and its actors compare.

The messages between them may change with any release, so both must run the same one.
"""

import importlib.metadata

try:
    VERSION = importlib.metadata.version("unstall")
except importlib.metadata.PackageNotFoundError:  # a copy of the source, such as py_modules makes
    VERSION = ""
