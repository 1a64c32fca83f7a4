"""Where a pass stands, in a form from which another process can go on."""

from typing import NamedTuple

from unstall._rng.generators import States
from unstall._transport.worker_state import WorkerState

# A rank, and a hash of what decided the sampler's order there. See `order_digest`.
OrderDigest = tuple[int, int]


class SamplerSnapshot(NamedTuple):
    """What a sampler's own ``state_dict`` methods gave in mid-pass, as text. It is part of the saved state."""

    read: int  # how many batches the sampler had given
    sampler: str | None
    iterator: str | None
    reader: str  # the `SamplerReader`'s progress


class Position(NamedTuple):
    """How far one pass has come, and how to read its sampler that far again. The fields are part of the saved state."""

    number: int  # of the pass, from 0
    delivered: int  # how many batches the user has been given
    base_seed: int = 0  # for workers that start in this pass
    drawn_seed: int | None = None  # the base seed again, if it was drawn for this pass and not derived
    pipe_seed: int | None = None  # which all ranks shuffle a DataPipe with
    epochs: tuple[int, ...] = ()  # as `samplers.epochs_of` gave them when the pass began
    # The sampler is replayed from these:
    states_at_iter: States | None = None  # its generators before ``iter()``
    states_at_first_read: States | None = None  # and before the first ``next()``
    shuffle_seed: int | None = None  # or just the seed that a default shuffle drew
    read: int = 0  # how many batches the sampler has given
    ended: bool = False  # it has raised StopIteration
    waiting: tuple[int, ...] = ()  # the numbers of the batches that were read and not delivered
    order_digest: OrderDigest | None = None
    # Since version 3:
    sampler_state: str | None = None  # its own, from before the pass
    sampler_snapshot: SamplerSnapshot | None = None
    # How many samples all ranks had had when the rest of the pass was dealt out anew. The counts above begin there.
    dealt: int = 0
    is_repeat: bool = False  # with uneven="repeat": the rank's own data has ended, and this pass fills the epoch
    others_go_on: bool = False  # the ranks have yet to agree that the epoch is over

    @property
    def has_begun(self) -> bool:
        """Whether the user has had a batch of this pass."""
        return self.delivered > 0 or self.dealt > 0

    @property
    def is_over(self) -> bool:
        return self.ended and not self.waiting and not self.others_go_on


class WorkerStates(NamedTuple):
    """The state of each worker in torch's mode, or of the main process's own dataset.

    The fields are part of the saved state.
    """

    rank: int
    workers: int
    base_seed: int
    turn: int  # the worker whose batch comes next
    states: tuple[WorkerState | None, ...]

    def carried_over(self) -> "WorkerStates":
        """Return the states for copies of the dataset that live on into the next pass."""
        states = tuple(None if state is None else state.carried_over() for state in self.states)
        return self._replace(turn=0, states=states)
