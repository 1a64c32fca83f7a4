"""Runs the demo in the terminal."""

import functools
import math
import os
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from unstall._demo import pictures
from unstall._demo.training import TrainingResult, train
from unstall._executor.inspection import default_context
from unstall._loader import DataLoader
from unstall._worker.fused import extensions

_BATCH_SIZE = 32
_WORKERS = 2
_MAX_EPOCHS = 40
_MAX_EPOCHS_WITHOUT_FORK = 3  # torch's workers then take seconds to start for each epoch
_MAX_LOADING_SECONDS = 10.0  # for each loader, if one process did all of it
_REDRAW_SECONDS = 0.1


def run_demo(folder: Path | None) -> int:
    """Trains with torch's loader and then with unstall's, and prints how they compare.

    It uses the images in `folder`, or generated ones if that is None. Returns the exit status: 0 if the weights match.
    """
    console = Console(markup=False, highlight=False, emoji=False)
    with tempfile.TemporaryDirectory(prefix="unstall-demo-") as scratch:
        if folder is None:
            pictures.generate(Path(scratch))
            selection = pictures.select(Path(scratch))
            source = "generated pictures"
        else:
            selection = pictures.select(folder.expanduser())
            source = f"of the {selection.images_in_folder} images in {str(folder)!r}"
        epochs = _choose_epochs(selection)
        count = len(selection.pictures)
        console.print(f"Training on {count} {source}: {epochs} epochs, batches of {_BATCH_SIZE}, {_WORKERS} workers.")
        if selection.unreadable:
            console.print(f"Left out {len(selection.unreadable)} unreadable, such as {selection.unreadable[0]!r}.")
        results = _train_with_both(console, selection, epochs)

    console.print("", _table_of(results), "")
    speedup = results["torch"].seconds / results["unstall"].seconds
    console.print(f"unstall ran at {speedup:.1f} times torch's speed.")
    if not extensions.HAS_DECODER:
        console.print(f"{extensions.NO_DECODER if extensions.HAS_KERNELS else extensions.NO_KERNELS}.")
    if not torch.equal(results["unstall"].weights, results["torch"].weights):
        console.print("The weights DO NOT match.")
        return 1
    console.print("The weights match, bit for bit.")
    return 0


def _choose_epochs(selection: pictures.Selection) -> int:
    """As many epochs as keep the demo short, but at least two, so that there is a boundary."""
    forks = default_context().get_start_method() == "fork"
    limit = _MAX_EPOCHS if forks else _MAX_EPOCHS_WITHOUT_FORK
    affordable = int(_MAX_LOADING_SECONDS / selection.reading_seconds)
    return max(2, min(limit, affordable))


def _train_with_both(console: Console, selection: pictures.Selection, epochs: int) -> dict[str, TrainingResult]:
    """Returns the result of each loader, by its name."""
    free_cores = (os.cpu_count() or 1) - _WORKERS  # leave the workers their cores
    torch.set_num_threads(max(1, min(4, free_cores)))
    dataset = selection.pictures

    # Without this, the first loader would pay for torch's warm-up.
    batch = torch.utils.data.default_collate([dataset[0]])
    train(lambda: [batch], selection.classes, epochs=2, on_step=lambda: None)

    loader_classes: dict[str, Any] = {"torch": torch.utils.data.DataLoader, "unstall": DataLoader}
    steps = epochs * math.ceil(len(dataset) / _BATCH_SIZE)
    results = {}
    # No refreshing thread: it would be forked with the workers, and compete with training.
    with Progress(console=console, auto_refresh=False) as progress, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        for name, loader_class in loader_classes.items():
            bar = _ProgressBar(progress, name, steps)
            make_loader = functools.partial(loader_class, dataset, _BATCH_SIZE, shuffle=True, num_workers=_WORKERS)
            results[name] = train(make_loader, selection.classes, epochs, on_step=bar.advance)
    return results


def _table_of(results: dict[str, TrainingResult]) -> Table:
    table = Table("loader", "steps/s", "waiting for data", "final loss", box=None, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for name, result in results.items():
        rate = result.steps / result.seconds
        wait_share = result.wait_seconds / result.seconds
        table.add_row(name, f"{rate:.1f}", f"{wait_share:.0%}", f"{result.loss:.4f}")
    return table


class _ProgressBar:
    """The bar of one training run. The training loop itself redraws it, now and then."""

    def __init__(self, progress: Progress, name: str, steps: int) -> None:
        self._progress = progress
        self._task = progress.add_task(name, total=steps)
        self._drawn_at = 0.0

    def advance(self) -> None:
        self._progress.advance(self._task)
        if time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._progress.refresh()
            self._drawn_at = time.monotonic()
