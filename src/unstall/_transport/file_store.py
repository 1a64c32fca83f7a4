"""The blocks of an arena where there is no memfd."""

import itertools
import os
import shutil
import tempfile
from multiprocessing.util import Finalize

from unstall._system import limits
from unstall._transport.memory import Block, Mapping, open_block


class FileStore:
    """The portable store: one temporary file for each block. An arena owns it."""

    memfd = None

    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="unstall-")
        self._numbers = itertools.count()
        self._trash = _Trash(self.folder)
        self.close = Finalize(self, self._trash.add_folder, exitpriority=0)

    def create(self, size: int) -> tuple[Block, Mapping]:
        """The block may hold old bytes."""
        block = self._trash.take(size) or self._new_file(size)
        try:
            mapping = open_block(block, None)
        except BaseException:
            self.discard(block)
            raise
        mapping.after_unmap = self._trash.empty
        return block, mapping

    def can_lend_many(self, block: Block) -> bool:
        return False  # only Linux can give back the unused part of a file

    def discard(self, block: Block) -> None:
        self._trash.add(block)

    def _new_file(self, size: int) -> Block:
        limits.check_file_size(size)
        path = os.path.join(self.folder, str(next(self._numbers)))
        with open(path, "wb") as file:
            file.truncate(size)
        return Block(path, size)


class _Trash:
    """The files that a `FileStore` has yet to delete. It lives until the store and all its mappings are gone.

    Windows cannot delete a file that any process has mapped. So deleting is tried again whenever a mapping ends, and
    meanwhile such a file can serve as a new block. Any thread may call it, so it uses only atomic steps.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._owner = os.getpid()
        self._blocks: dict[Block, bool] = {}
        self._has_folder = False

    def add(self, block: Block) -> None:
        self._blocks[block] = True

    def add_folder(self) -> None:
        self._has_folder = True
        self.empty()

    def take(self, size: int) -> Block | None:
        for block in list(self._blocks):
            if block.size == size and self._blocks.pop(block, False):
                return block
        return None

    def empty(self) -> None:
        if os.getpid() != self._owner:
            return
        if self._has_folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            return
        for block in list(self._blocks):
            if self._blocks.pop(block, False):
                try:
                    os.unlink(str(block.name))
                except PermissionError:
                    self.add(block)
                except OSError:  # someone else has deleted it
                    pass
