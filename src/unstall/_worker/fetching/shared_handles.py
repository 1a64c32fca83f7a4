"""Warns of a handle that threads share though it has a position or a result, which one call may set for another."""

import functools
from collections.abc import Iterable
from typing import Any

from unstall._inspect.walk import Fingerprint
from unstall._util.package import package_of
from unstall._worker.handles import LOCK_TYPES

# Beside anything that can seek: by package and class, the method that relies on the handle's state.
_STATEFUL_METHODS = {
    ("tarfile", "TarFile"): "extractfile",
    ("sqlite3", "Cursor"): "execute",
    ("cv2", "VideoCapture"): "read",
    ("cv2", "CLAHE"): "apply",
}
_THREAD_NAMES = ("get_ident", "current_thread")  # code that uses one keeps a handle for each thread


def warning_for_threads(fingerprint: Fingerprint, opened: Iterable[Any] = ()) -> str | None:
    """Return a warning if the dataset uses such a handle and has no lock. `opened` has any that were made since."""
    held = [*fingerprint.objects.values(), *fingerprint.pinned, *opened]
    # Before Python 3.12 each cached property has a lock, which guards only its first use.
    ignored = {id(vars(value).get("lock")) for value in held if type(value) is functools.cached_property}
    held_types = {type(value) for value in held if id(value) not in ignored}
    if not held_types.isdisjoint(LOCK_TYPES) or not fingerprint.names.isdisjoint(_THREAD_NAMES):
        return None
    for held_type in sorted(held_types, key=lambda cls: cls.__name__):
        method = _STATEFUL_METHODS.get((package_of(held_type.__module__), held_type.__name__))
        if method in fingerprint.names:
            return (
                f"The dataset holds a {held_type.__name__} and calls {method}. With threads_per_worker, the threads "
                "share it, and can get each other's results. Use a lock, or one for each thread in a threading.local."
            )
        if "seek" in fingerprint.names and hasattr(held_type, "seek"):
            return (
                "The dataset holds an open file and calls seek. With threads_per_worker, the threads share its offset, "
                "and can read each other's rows. Use os.pread, a lock, or a file for each thread in a threading.local."
            )
    return None
