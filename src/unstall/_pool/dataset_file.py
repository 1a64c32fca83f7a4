"""Writes the dataset for workers that are not forked, within the limit on a file's size."""

import errno
import io

from unstall._pool.pickled_dataset import PickledDataset
from unstall._system.limits import CheckedFile
from unstall._transport.messages import UserObjects


def write_dataset(user_objects: UserObjects, descriptor: int) -> PickledDataset:
    """The file is empty, and stays open."""
    try:
        with io.BufferedWriter(CheckedFile(descriptor, "w", closefd=False)) as file:
            return PickledDataset(user_objects, file)
    except TypeError as error:
        # Arrays are written while they are pickled, so a lack of room looks like a refusal to be pickled.
        cause = error.__cause__
        is_too_large = isinstance(cause, OSError) and cause.errno in (errno.EFBIG, errno.ENOSPC)
        if cause is not None and (is_too_large or isinstance(cause, MemoryError)):
            raise cause from None
        raise
