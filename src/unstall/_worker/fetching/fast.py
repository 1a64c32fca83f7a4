"""Shortcuts that make a whole batch without loading its samples one by one. Each may decline."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from unstall._worker.fetching.gather import Gatherer


class FastFetcher(Protocol):
    """Gives exactly the batch that the dataset and ``collate_fn`` would give. Whoever asked for it owns it."""

    def fetch(self, keys: Any, allocate: Callable[[Sequence[int], torch.dtype], torch.Tensor] | None = None) -> Any:
        """The batch, or None to decline. The caller then loads the samples in the usual way.

        `allocate` gives the memory for each tensor of the batch.
        """

    def fits(self, most_bytes: int, most_sample_bytes: int) -> bool:
        """Whether the whole dataset, and each of its samples, is within these sizes."""

    def frozen(self) -> "FastFetcher":
        """A copy that later edits of the dataset do not reach, as they would not reach a forked worker."""

    def dataset(self) -> Any:
        """The same data as a dataset, for the batches that `fetch` declines."""


def fast_fetcher_for(dataset: Any, collate_fn: Any) -> FastFetcher | None:
    """None if no shortcut is known to be exact for these."""
    return Gatherer.of(dataset, collate_fn)
