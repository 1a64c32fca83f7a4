"""Where a source that is its own iterator was left. It outlives the wrapper, since users may make one each epoch."""

import dataclasses
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from unstall._prefetch.background import Background


class SourcePass:
    """One pass over the source."""

    def __init__(self, iterator: Iterator[Any] | None, length: int | None) -> None:
        self.iterator = iterator
        self.is_source = iterator is None  # the source is its own iterator, and so has one place for all passes
        self.length = length  # as it was before anything was read: some count down, and DALI's changes at the end
        self.pulled = self.taken = 0  # batches and errors: by the thread, and of those by the consumer
        self.is_over = False  # the source has raised StopIteration, or is not wanted any more
        self.suspect = False  # an earlier pass has had batches from this very iterator
        self.begins_midway = False  # where another wrapper left off, which may be just before the end

    def end(self) -> None:
        """A generator's ``finally`` runs now, so call it on the thread that ran the rest."""
        self.iterator, self.is_over = None, True


@dataclasses.dataclass
class Trail:
    """Nothing in it may refer to the source, which would then never be freed."""

    source_pass: SourcePass | None = None  # the latest, if the source is its own iterator
    reader: "weakref.ref[Any] | None" = None  # the one that read it last
    background: Background | None = None  # that reader's thread, which may still be inside the source


_trails: dict[int, Trail] = {}


def trail_of(source: Iterable[Any]) -> Trail:
    """The same for every wrapper of one iterator, if that can be weakly referred to."""
    if isinstance(source, Iterator) and type(source).__weakrefoffset__ and id(source) not in _trails:
        _trails[id(source)] = Trail()
        weakref.finalize(source, _trails.pop, id(source), None).atexit = False
    return _trails.get(id(source), Trail())
