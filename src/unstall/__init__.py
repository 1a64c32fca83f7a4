"""A drop-in PyTorch ``DataLoader`` that keeps training fed, on exactly the right data."""

import importlib as _importlib
import typing as _typing

from unstall import _old_paths

_old_paths.register()

# The module that defines each public name. It is imported when the name is first used, so that a program pays only
# for what it needs.
_MODULE_OF = {
    "BadSample": "_iterator.bad_samples",
    "DataLoader": "_loader",
    "DataWarning": "_errors",
    "Finding": "_doctor.report",
    "PackedList": "_datasets.packed_list",
    "Report": "_doctor.report",
    "cache": "_datasets.caching",
    "install": "integrations._install",
    "pack": "_datasets.packing",
    "prefetch": "_prefetch.wrapper",
    "report": "integrations._report",
    "shard": "_shard",
    "uninstall": "integrations._install",
}

__all__ = [
    "BadSample",
    "DataLoader",
    "DataWarning",
    "Finding",
    "PackedList",
    "Report",
    "cache",
    "install",
    "pack",
    "prefetch",
    "report",
    "shard",
    "uninstall",
]

if _typing.TYPE_CHECKING:
    from unstall._datasets.caching import cache
    from unstall._datasets.packed_list import PackedList
    from unstall._datasets.packing import pack
    from unstall._doctor.report import Finding, Report
    from unstall._errors import DataWarning
    from unstall._iterator.bad_samples import BadSample
    from unstall._loader import DataLoader
    from unstall._prefetch.wrapper import prefetch
    from unstall._shard import shard
    from unstall.integrations._install import install, uninstall
    from unstall.integrations._report import report
else:

    def __getattr__(name):
        if name == "integrations":
            return _importlib.import_module("unstall.integrations")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'unstall' has no attribute {name!r}")
        module = _importlib.import_module(f"unstall.{_MODULE_OF[name]}")
        value = getattr(module, name)
        globals()[name] = value  # so that later uses do not come here
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
