"""Where an arena gets its blocks on a system without memfd: one temporary file for each."""

import itertools
import os
import shutil
import tempfile
from multiprocessing.util import Finalize

from unstall._system import limits
from unstall._transport.memory import Block, Mapping, open_block


class FileStore:
    """The portable store of blocks, with the same methods as `MemfdStore`. An arena owns it.

    Its folder is removed when it is closed or dropped, or at exit.
    """

    memfd = None

    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="unstall-")
        self._file_numbers = itertools.count()
        self._trash = _Trash(self.folder)
        self.close = Finalize(self, self._trash.add_folder, exitpriority=0)

    def create(self, size: int) -> tuple[Block, Mapping]:
        """Provide a block of this size, and map it. It may hold old data."""
        block = self._trash.take(size)
        if block is None:
            block = self._new_file(size)
        try:
            mapping = open_block(block, memfd=None)
        except BaseException:
            self.discard(block)
            raise
        mapping.after_unmap = self._trash.empty
        return block, mapping

    def can_lend_many(self, block: Block) -> bool:
        """Never, since a kept batch would cost its whole file: only Linux can give back the unused part."""
        return False

    def discard(self, block: Block) -> None:
        """Take back a block. Its file is deleted when a mapping next ends."""
        self._trash.add(block)

    def _new_file(self, size: int) -> Block:
        limits.check_file_size(size)
        path = os.path.join(self.folder, str(next(self._file_numbers)))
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
        self._owner_pid = os.getpid()
        self._blocks: dict[Block, bool] = {}  # a set whose `pop` says, in one step, which thread has got the block
        self._includes_folder = False

    def add(self, block: Block) -> None:
        self._blocks[block] = True

    def add_folder(self) -> None:
        """Delete the whole folder, at once and again at each later `empty`."""
        self._includes_folder = True
        self.empty()

    def take(self, size: int) -> Block | None:
        """Take out a block of exactly this size to use it again, if there is one."""
        for block in list(self._blocks):
            if block.size == size and self._blocks.pop(block, False):
                return block
        return None

    def empty(self) -> None:
        """Delete what can be deleted. A forked child deletes nothing."""
        if os.getpid() != self._owner_pid:
            return
        if self._includes_folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            return
        for block in list(self._blocks):
            if self._blocks.pop(block, False):
                self._try_delete(block)

    def _try_delete(self, block: Block) -> None:
        try:
            os.unlink(str(block.name))
        except PermissionError:  # a process still has it mapped
            self.add(block)
        except OSError:  # someone else has deleted it
            pass
