"""Where a lap stands, in a form from which another process can go on."""

from typing import NamedTuple

from unstall._rng.generators import States
from unstall._transport.messages import WorkerState


class Position(NamedTuple):
    """The fields are part of the saved format."""

    number: int
    delivered: int
    base_seed: int = 0
    drawn_seed: int | None = None
    pipe_seed: int | None = None
    epochs: tuple[int, ...] = ()
    # The sampler is replayed from these:
    states_at_iter: States | None = None  # its generators before ``iter()``
    states_at_first_read: States | None = None  # and before the first ``next()``
    shuffle_seed: int | None = None  # or just the seed that a default shuffle drew
    read: int = 0
    ended: bool = False
    waiting: tuple[int, ...] = ()  # the numbers of the batches that were read and not delivered
    order_digest: tuple[int, int] | None = None  # a rank, and a digest of what the sampler gave there


class WorkerStates(NamedTuple):
    """Of each worker in torch's mode, or of the trainer's own dataset. The fields are part of the saved format."""

    rank: int
    workers: int
    base_seed: int
    turn: int  # the worker whose batch comes next
    states: tuple[WorkerState | None, ...]

    def carried_over(self) -> "WorkerStates":
        return self._replace(turn=0, states=tuple(mark and mark.carried_over() for mark in self.states))
