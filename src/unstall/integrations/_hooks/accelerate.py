"""Notices when Accelerate is about to rebuild one of unstall's loaders as one of torch's, and steps in.

This module does not import Accelerate. `accelerate_wrappers` does, and is imported only at that moment.
"""

import functools
import sys
from typing import Any, TypeVar

from unstall._config.checks import shards_in
from unstall._startup.imports import when_imported

_Class = TypeVar("_Class", bound=type)


class _PreparedFlag:
    """A descriptor on the class of loader, for the attribute that tells Accelerate whether a loader is prepared.

    It always reads False. Accelerate reads it just before it rebuilds a loader, so reading it enables the wrappers.
    """

    def __init__(self, loader_class: type) -> None:
        self._loader_class = loader_class

    def __get__(self, loader: Any, owner: type | None = None) -> bool:
        if loader is not None and "accelerate.accelerator" in sys.modules:
            from unstall.integrations._hooks import accelerate_wrappers

            accelerate_wrappers.enable(self._loader_class)
        return False


def survives_accelerate(loader_class: _Class) -> _Class:
    """A class decorator. It makes ``Accelerator.prepare`` keep the class, whichever package was imported first."""
    loader_class._is_accelerate_prepared = _PreparedFlag(loader_class)  # type: ignore[attr-defined]
    return loader_class


def leave_ranks_to_accelerate() -> None:
    """Have ``unstall.shard`` split only between workers, once Accelerate deals its batches to the ranks.

    Otherwise the stream would be split twice, and most of it lost. It holds for torch's own loader too.
    """
    when_imported("accelerate", _patch_dealers)


def _patch_dealers() -> None:
    data_loader = sys.modules["accelerate.data_loader"]
    for dealer in (data_loader.DataLoaderDispatcher, data_loader.IterableDatasetShard):
        _patch_dealer(dealer)


def _patch_dealer(dealer: Any) -> None:
    original = dealer.__init__

    @functools.wraps(original)
    def init(self: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        for shard in shards_in(dataset):
            shard.splits_ranks = False
        original(self, dataset, *args, **kwargs)

    dealer.__init__ = init
