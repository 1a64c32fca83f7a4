"""Under ``install()``, warns of an empty epoch in Lightning, whatever kind of iterable it trains on.

It does not import Lightning. ``tests/integration/test_stall_monitor.py`` pins the private names that it uses.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

from unstall._errors import DataWarning
from unstall._startup.imports import when_imported
from unstall.integrations._hooks.lightning import FIT_LOOP_MODULES

EMPTY_EPOCH = (
    "was empty: the training loader gave no batch. An iterator can be read only once, and a source "
    "that resets itself only at its StopIteration needs unstall.prefetch(source)."
)
_EMPTY_AFTER_RESUME = (
    "was empty: the training loader gave no batch after the resume. Its state may stand at the end of the last pass. "
    "unstall.DataLoader goes on from there with the next pass."
)
_WARNED_ATTRIBUTE = "_unstall_warned"  # of a fit loop


@functools.cache
def watch_lightning(needs_check: Callable[[Any], bool]) -> None:
    """Check each epoch in which `needs_check` returns True for one of the loaders. Later calls do nothing."""
    for module_name in FIT_LOOP_MODULES:
        when_imported(module_name, functools.partial(_patch_advance, module_name, needs_check))


def _patch_advance(module_name: str, needs_check: Callable[[Any], bool]) -> None:
    loop_class: Any = getattr(sys.modules[module_name], "_FitLoop", None)
    if loop_class is None:  # before version 2
        return
    run_epoch = loop_class.advance

    @functools.wraps(run_epoch)
    def advance(loop: Any) -> None:
        problem = _EMPTY_AFTER_RESUME if loop.restarting else EMPTY_EPOCH
        run_epoch(loop)
        if _was_empty(loop) and any(map(needs_check, loop._combined_loader.flattened)) and not _is_told(loop):
            setattr(loop, _WARNED_ATTRIBUTE, True)
            warnings.warn(f"Epoch {loop.trainer.current_epoch} {problem}", DataWarning, stacklevel=1)

    loop_class.advance = advance


def _was_empty(loop: Any) -> bool:
    fetcher = loop._data_fetcher
    return bool(fetcher.done and not fetcher.fetched)


def _is_told(loop: Any) -> bool:
    """Whether this has warned already, or a `StallMonitor` will."""
    has_monitor = any(type(callback).__name__ == "StallMonitor" for callback in loop.trainer.callbacks)
    return has_monitor or hasattr(loop, _WARNED_ATTRIBUTE)
