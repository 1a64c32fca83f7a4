"""Decides when a worker's private memory has kept growing for long enough that a new worker would pay."""

from typing import NamedTuple

# A worker lives this many times as long as starting it takes, so that replacing it costs under 3% of its time. The rest
# of that share is for the old worker's exit.
_AGE_PER_START = 50
_MIN_GROWTH_BYTES = 24 << 20
_BATCHES_IN_HAND = 4  # a reading may include so many, which the worker's heap keeps
# A new worker that is this large after so much of its predecessor's life needs the memory at once.
_REGROWN_SHARE = 0.8
_EARLY_LIFE_SHARE = 0.25
# A worker that has become this much quicker is filling a cache, which a new one would have to fill again.
_CACHE_SPEED_UP = 1.25
# An import, or a first large batch, makes a worker larger in one or two steps. A leak does so again and again.
_MIN_STEADY_RISES = 4
_MIN_AGE_STEP = 1.05  # readings that are closer in age are kept as one, the larger


class _Reading(NamedTuple):
    """A worker's private memory at one age."""

    age: float
    private_bytes: int
    work: "_Work"  # so far


class _Work(NamedTuple):
    """What a worker has loaded."""

    samples: int = 0
    seconds: float = 0.0


class MemoryGrowth:
    """The memory readings of one set of workers. A dispatcher makes one for each set."""

    def __init__(self) -> None:
        self._patience = 1.0  # a factor on the least age, which doubles whenever a replacement was in vain
        # By worker:
        self._readings: dict[int, list[_Reading]] = {}
        self._work: dict[int, _Work] = {}
        self._predecessors: dict[int, _Reading] = {}  # the last reading of the worker that it replaced

    def observe_task(self, worker: int, samples: int, seconds: float, is_first: bool) -> None:
        """Record the time that a task spent in the dataset. A worker's first does not count, and starts its record."""
        if is_first:
            self._readings.pop(worker, None)
            self._work[worker] = _Work()
            return
        work = self._work.get(worker, _Work())
        self._work[worker] = _Work(work.samples + samples, work.seconds + seconds)

    def observe(self, worker: int, age: float, private_bytes: int, batch_bytes: int) -> int:
        """Record a reading. Returns by how much the worker has grown in the later half of its life, or 0 if little."""
        readings = self._readings.setdefault(worker, [])
        latest = _Reading(age, private_bytes, self._work.get(worker, _Work()))
        if readings and age < _MIN_AGE_STEP * readings[-1].age:
            readings[-1] = readings[-1]._replace(private_bytes=max(private_bytes, readings[-1].private_bytes))
        else:
            readings.append(latest)
        self._back_off_if_regrown(worker, latest)

        early = [reading.private_bytes for reading in readings if reading.age <= age / 2]
        growth = private_bytes - max(early, default=readings[0].private_bytes)
        if growth < _MIN_GROWTH_BYTES + _BATCHES_IN_HAND * batch_bytes:
            return 0
        return growth

    def _back_off_if_regrown(self, worker: int, reading: _Reading) -> None:
        predecessor = self._predecessors.get(worker)
        if predecessor is None or reading.age > _EARLY_LIFE_SHARE * predecessor.age:
            return
        if reading.private_bytes > _REGROWN_SHARE * predecessor.private_bytes:
            del self._predecessors[worker]
            self._patience *= 2

    def has_grown_steadily(self, worker: int) -> bool:
        """Return whether several readings have each found the worker clearly larger than all before."""
        first, *later = self._readings[worker]
        largest = first.private_bytes
        rises = 0
        for reading in later:
            if reading.private_bytes >= largest + _MIN_GROWTH_BYTES:
                largest = reading.private_bytes
                rises += 1
        return rises >= _MIN_STEADY_RISES

    def is_worth_replacing(self, worker: int, age: float, start_seconds: float) -> bool:
        """Return whether a growing worker of this age is to be replaced, if a new one takes `start_seconds`."""
        return age >= self._patience * _AGE_PER_START * start_seconds and not self._has_sped_up(worker, age)

    def _has_sped_up(self, worker: int, age: float) -> bool:
        readings = self._readings[worker]
        early = next((reading for reading in reversed(readings) if reading.age <= age / 2), readings[0]).work
        total = self._work.get(worker, _Work())
        late = _Work(total.samples - early.samples, total.seconds - early.seconds)
        return early.seconds * late.samples > _CACHE_SPEED_UP * late.seconds * early.samples

    def note_replacement(self, worker: int) -> None:
        self._predecessors[worker] = self._readings.pop(worker)[-1]
