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
from unstall._demo.training import Result, train
from unstall._executor.worker_factory import default_context
from unstall._loader import DataLoader

_BATCH_SIZE = 32
_WORKERS = 2
_MOST_EPOCHS = 40
_SPAWNED_EPOCHS = 3  # without fork, torch's workers take seconds to start for each epoch
_LOADING_SECONDS = 10.0
_REDRAW_SECONDS = 0.1


def run_demo(folder: Path | None) -> int:
    """Returns the exit status: 0 if the weights match."""
    console = Console(markup=False, highlight=False, emoji=False)
    with tempfile.TemporaryDirectory(prefix="unstall-demo-") as scratch:
        if folder is None:
            pictures.generate(Path(scratch))
        selection = pictures.select(Path(scratch) if folder is None else folder.expanduser())
        forks = default_context().get_start_method() == "fork"
        epochs = max(2, min(_MOST_EPOCHS if forks else _SPAWNED_EPOCHS, int(_LOADING_SECONDS / selection.seconds)))
        count = len(selection.pictures)
        source = "generated pictures" if folder is None else f"of the {selection.found} images in {str(folder)!r}"
        console.print(f"Training on {count} {source}: {epochs} epochs, batches of {_BATCH_SIZE}, {_WORKERS} workers.")
        if selection.unreadable:
            console.print(f"Left out {len(selection.unreadable)} unreadable, such as {selection.unreadable[0]!r}.")
        theirs, ours = _train_both(console, selection, epochs)

    table = Table("loader", "steps/s", "waiting for data", "final loss", box=None, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for name, result in (("torch", theirs), ("unstall", ours)):
        rate, share = result.steps / result.seconds, result.waiting / result.seconds
        table.add_row(name, f"{rate:.1f}", f"{share:.0%}", f"{result.loss:.4f}")
    console.print("", table, "")
    match = torch.equal(ours.weights, theirs.weights)
    console.print(f"unstall ran at {theirs.seconds / ours.seconds:.1f} times torch's speed.")
    console.print("The weights match, bit for bit." if match else "The weights DO NOT match.")
    return 0 if match else 1


def _train_both(console: Console, selection: pictures.Selection, epochs: int) -> list[Result]:
    torch.set_num_threads(max(1, min(4, (os.cpu_count() or 1) - _WORKERS)))  # leave the workers their cores
    dataset = selection.pictures
    batch = torch.utils.data.default_collate([dataset[0]])
    train(lambda: [batch], selection.classes, 2, lambda: None)  # or the first loader would pay for torch's warm-up
    results = []
    # No refreshing thread: it would be forked with the workers, and compete with training.
    with Progress(console=console, auto_refresh=False) as progress, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loaders: dict[str, Any] = {"torch": torch.utils.data.DataLoader, "unstall": DataLoader}
        for name, kind in loaders.items():
            bar = _Bar(progress, name, epochs * math.ceil(len(dataset) / _BATCH_SIZE))
            make = functools.partial(kind, dataset, _BATCH_SIZE, shuffle=True, num_workers=_WORKERS)
            results.append(train(make, selection.classes, epochs, bar.advance))
    return results


class _Bar:
    def __init__(self, progress: Progress, name: str, steps: int) -> None:
        self._progress, self._task = progress, progress.add_task(name, total=steps)
        self._drawn = 0.0

    def advance(self) -> None:
        self._progress.advance(self._task)
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._progress.refresh()
            self._drawn = time.monotonic()
