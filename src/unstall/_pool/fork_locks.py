"""Tells whether a stuck worker waits for a lock, which it may have inherited in a locked state."""

import contextlib
import linecache
import re

HINT = (
    "It is waiting for a lock. If another thread held that when the worker was forked, it is never released. "
    'Then give the loader multiprocessing_context="spawn", or make the lock in each worker.'
)

_LAST_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+) in \S+\Z')
_TAKES_LOCK = re.compile(r"\.acquire\(|^\s*with\b.*(lock|mutex)", re.IGNORECASE)


def waits_for_lock(pid: int | None, stack: str) -> bool:
    """`stack` is the worker's, as text, with the most recent call last."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/wchan") as file:
        if "futex" in file.read():  # which shows the locks of native code too
            return True
    frame = _LAST_FRAME.search(stack)
    return frame is not None and _TAKES_LOCK.search(linecache.getline(frame["file"], int(frame["line"]))) is not None
