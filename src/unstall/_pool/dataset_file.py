"""Writes the dataset for local workers that are not forked, within the limit on a file's size."""

import errno
import io

from unstall._pool.pickled_dataset import PickledDataset
from unstall._system.limits import CheckedFile
from unstall._transport.messages import UserObjects


def write_dataset(user_objects: UserObjects, descriptor: int) -> PickledDataset:
    """Pickle the user's objects into an empty file, and leave the file open."""
    try:
        with io.BufferedWriter(CheckedFile(descriptor, "w", closefd=False)) as file:
            return PickledDataset(user_objects, file)
    except TypeError as error:
        # Arrays are written while they are pickled, so a lack of room looks like a refusal to be pickled.
        cause = error.__cause__
        if cause is not None and _is_lack_of_room(cause):
            raise cause from None
        raise


def _is_lack_of_room(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    return isinstance(error, OSError) and error.errno in (errno.EFBIG, errno.ENOSPC)
