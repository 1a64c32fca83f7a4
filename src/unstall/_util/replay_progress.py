"""Shows how far the replay of a stream has come, once it has taken long enough to be noticed."""

import logging
from time import monotonic
from typing import Any

_LOG = logging.getLogger("unstall")
QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.2


class ReplayProgress:
    """A progress bar on standard error. An executor owns one while its stream is replayed, and then closes it."""

    def __init__(self, total_batches: int, is_shown: bool) -> None:
        """Only one rank's is shown, since several would write over each other."""
        self._total_batches = total_batches
        self._is_shown = is_shown
        self._next_draw = monotonic() + QUIET_SECONDS
        self._bar: Any = None

    def update(self, batches: int) -> None:
        """Show that so many batches have been read again. 0 says that the replay is over."""
        if not batches:
            self.close()
        elif self._is_shown and monotonic() >= self._next_draw:
            self._next_draw = monotonic() + _REDRAW_SECONDS
            if self._bar is None:
                self._open()
            self._bar.update(self._bar.task_ids[0], completed=batches, refresh=True)

    def _open(self) -> None:
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        console = Console(stderr=True)
        if not console.is_terminal:  # where the bar appears only once it is complete
            _LOG.warning("DataLoader is replaying %d batches of its IterableDataset, to resume.", self._total_batches)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        self._bar = Progress(
            *columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        self._bar.add_task("Replaying the stream", total=self._total_batches)
        self._bar.start()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=self._total_batches)
            self._bar.stop()
            self._bar = None
