"""What Linux counts for each thread. A reading takes a few microseconds, and gives 0 on other systems."""

import os
from typing import Literal


class ThreadCounter:
    """One count of the thread that made it. It keeps a file open, so a worker owns one for life.

    "io" counts the bytes that were read, and "schedstat" the nanoseconds that were spent waiting for a core.
    """

    def __init__(self, file_name: Literal["io", "schedstat"]) -> None:
        self._descriptor: int | None
        try:
            self._descriptor = os.open(f"/proc/thread-self/{file_name}", os.O_RDONLY)
        except OSError:
            self._descriptor = None

    def read(self) -> int:
        if self._descriptor is None:
            return 0
        try:
            return int(os.pread(self._descriptor, 48, 0).split()[1])  # in both files it is the second word
        except (OSError, IndexError, ValueError):
            return 0
