"""The dataset, pickled once into a file that every worker maps, for workers that cannot inherit it.

The file holds, in this order:

1. The large buffers, such as those of arrays and tensors, each aligned.
2. A pickle of the user's objects and the extras, and then one of the classes that were pickled by value.
3. The index: a pickle of where part 2 starts, and of the offset and size of each buffer.
4. The footer: where the index starts.
"""

import functools
import mmap
import pickle
import struct
from typing import IO, Any

from unstall._inspect.unpicklable import path_to_unpicklable
from unstall._pool.dataset_pickler import PROTOCOL, DatasetPickler, provide_inherited
from unstall._transport.encoding import ALIGNMENT
from unstall._transport.memory import PAGE, round_up
from unstall._transport.messages import UserObjects
from unstall._transport.pickling import register_classes

_FOOTER = struct.Struct("Q")


class PickledDataset:
    """Writes the user's objects, and any named `extras`, to an empty file, and tells what else a worker needs.

    Its pickler refers to all that was pickled, so a launcher takes what it needs and drops this at once.

    Attributes:
        modules: The modules that the pickle takes names from.
        inherited: What only multiprocessing can pass on, as a process starts. The launcher must keep these objects
            while there are workers, and get them to `load`.

    Raises:
        TypeError: Something cannot be pickled. The message names it.
    """

    def __init__(
        self,
        user_objects: UserObjects,
        file: IO[bytes],
        pickler_class: type[DatasetPickler] = DatasetPickler,
        extras: dict[str, Any] | None = None,
    ) -> None:
        extras = extras or {}
        buffer_spans: list[tuple[int, int]] = []
        chunks = _Chunks()
        self.pickler = pickler_class(chunks, PROTOCOL, functools.partial(_write_buffer, file, buffer_spans))
        try:
            self.pickler.dump((user_objects, extras))
        except Exception as error:
            roots = {**user_objects._asdict(), **extras}
            part = path_to_unpicklable(roots, functools.partial(_try_pickling, pickler_class))
            raise TypeError(pickler_class.REFUSAL.format(part=part or "one of them", error=error)) from error

        # Both sides know these classes by number, so that a sample can be an instance of one.
        classes = [(id(local_class), local_class) for local_class in self.pickler.local_classes]
        self.pickler.dump(classes)
        register_classes(classes)

        _finish_file(file, chunks.chunks, buffer_spans)
        self.modules = list(self.pickler.modules)
        self.inherited = self.pickler.inherited


class _Chunks:
    """Stands in for a file, and holds the pickles in memory while the buffers are written to the real one."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []

    def write(self, data: Any) -> None:
        self.chunks.append(data if type(data) is bytes else bytes(data))


def _write_buffer(file: IO[bytes], buffer_spans: list[tuple[int, int]], buffer: pickle.PickleBuffer) -> bool:
    """Write a large buffer to the file, and note where. Returns True for a small one, which stays in the pickle."""
    with buffer.raw() as data:
        if data.nbytes < PAGE:
            return True
        offset = file.seek(round_up(file.tell(), ALIGNMENT))
        buffer_spans.append((offset, data.nbytes))
        file.write(data)
    return False


def _finish_file(file: IO[bytes], chunks: list[bytes], buffer_spans: list[tuple[int, int]]) -> None:
    """Write all that follows the buffers."""
    pickles_start = file.tell()
    file.writelines(chunks)
    index_start = file.tell()
    pickle.dump((pickles_start, buffer_spans), file)
    file.write(_FOOTER.pack(index_start))
    file.flush()


def _try_pickling(pickler_class: type[DatasetPickler], value: Any) -> None:
    """Raise if the value cannot be pickled. No buffer is copied."""
    pickler_class(_Chunks(), PROTOCOL, lambda _: False).dump(value)


def load(descriptor: int, inherited: list[Any]) -> UserObjects:
    """Like `load_with_extras`, for a file that has none."""
    user_objects, _ = load_with_extras(descriptor, inherited)
    return user_objects


def load_with_extras(descriptor: int, inherited: list[Any]) -> tuple[UserObjects, dict[str, Any]]:
    """In a worker, read a file that `PickledDataset` wrote.

    Arrays and tensors stay in the file's pages, which the workers share until one writes to them.
    """
    provide_inherited(inherited)
    file = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    view = memoryview(file)
    (index_start,) = _FOOTER.unpack(view[-_FOOTER.size :])
    pickles_start, buffer_spans = pickle.loads(view[index_start:])
    file.seek(pickles_start)
    unpickler = pickle.Unpickler(file, buffers=[view[offset : offset + size] for offset, size in buffer_spans])
    user_objects, extras = unpickler.load()
    register_classes(unpickler.load())
    return user_objects, extras
