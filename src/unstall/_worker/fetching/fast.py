"""The shortcut in fetching: a whole batch at once, with exactly the usual result, in any process."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from unstall._worker.fetching.gather import Gatherer


class FastFetcher(Protocol):
    """Makes whole batches, exactly as the dataset and ``collate_fn`` would make them.

    Whoever asked for it owns it. A worker keeps its own for as long as it runs.
    """

    def fetch(self, keys: Any, allocate: Callable[[Sequence[int], torch.dtype], torch.Tensor] | None = None) -> Any:
        """Return the batch, or None to decline. The caller then loads the samples in the usual way.

        `allocate` gives the memory for each tensor of the batch, from its shape and dtype.
        """

    def fits(self, max_bytes: int, max_sample_bytes: int) -> bool:
        """Whether the whole dataset, and each of its samples, is within these sizes."""

    def frozen(self) -> "FastFetcher":
        """Return a copy that later edits of the dataset do not reach, as they would not reach a forked worker."""

    def dataset(self) -> Any:
        """Return the same data as a dataset, for the batches that `fetch` declines."""


def fast_fetcher_for(dataset: Any, collate_fn: Any) -> FastFetcher | None:
    """Return a fast fetcher, or None if none is known to be exact for these. It changes nothing in the process."""
    return Gatherer.of(dataset, collate_fn)
