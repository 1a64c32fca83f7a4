"""Under ``install()``, warns of an empty epoch in Lightning, whatever kind of iterable it trains on.

It does not import Lightning. ``tests/integration/test_stall_monitor.py`` pins the private names that it uses.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch.utils import data

from unstall._errors import DataWarning
from unstall._startup.imports import when_imported
from unstall.integrations._hooks.lightning import FIT_LOOP_MODULES

EMPTY_EPOCH = (
    "was empty: the training loader gave no batch. An iterator can be read only once, and a source "
    "that resets itself only at its StopIteration needs unstall.prefetch(source)."
)
_WARNED_ATTRIBUTE = "_unstall_warned"  # of a fit loop


@functools.cache
def watch_lightning(is_wanted: Callable[[], bool]) -> None:
    """Check each epoch that ends while `is_wanted` returns True. Later calls do nothing."""
    for module_name in FIT_LOOP_MODULES:
        when_imported(module_name, functools.partial(_patch_advance, module_name, is_wanted))


def _patch_advance(module_name: str, is_wanted: Callable[[], bool]) -> None:
    loop_class: Any = getattr(sys.modules[module_name], "_FitLoop", None)
    if loop_class is None:  # before version 2
        return
    run_epoch = loop_class.advance

    @functools.wraps(run_epoch)
    def advance(loop: Any) -> None:
        run_epoch(loop)
        if is_wanted() and _was_empty(loop) and not _is_told_elsewhere(loop):
            setattr(loop, _WARNED_ATTRIBUTE, True)
            warnings.warn(f"Epoch {loop.trainer.current_epoch} {EMPTY_EPOCH}", DataWarning, stacklevel=1)

    loop_class.advance = advance


def _was_empty(loop: Any) -> bool:
    fetcher = loop._data_fetcher
    return bool(fetcher.done and not fetcher.fetched)


def _is_told_elsewhere(loop: Any) -> bool:
    """Whether this has warned already, or a `StallMonitor` will, or the loaders themselves do."""
    if hasattr(loop, _WARNED_ATTRIBUTE):
        return True
    if any(type(callback).__name__ == "StallMonitor" for callback in loop.trainer.callbacks):
        return True
    return all(map(_checks_its_own_epochs, loop._combined_loader.flattened))


def _checks_its_own_epochs(loader: Any) -> bool:
    return type(loader) is data.DataLoader or type(loader).__module__.startswith("unstall")
