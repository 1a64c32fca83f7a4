"""Stats of runs that never happened: torch's loader on a made-up clock, with no process and no sleep."""

from unstall._doctor.diagnosis import diagnose
from unstall._doctor.recording.records import LONG_SECONDS, CodeLocation, Notes, Setup, Trace, WorkerStart
from unstall._doctor.recording.stats import Stats
from unstall._doctor.recording.steps import DELIVERED, ENDED, STARTED
from unstall._doctor.report import Report

BATCH_SIZE = 8
LOADING = CodeLocation(collating=False, line="data.py:7 in __getitem__", transform="Decode")
COLLATING = CodeLocation(collating=True, line="data.py:30 in pad", transform=None)


class Run:
    """A made-up run of one loader. Its arguments are fields of `Setup`, and its methods add to `stats` and chain."""

    def __init__(self, workers=2, cores=8, **setup):
        defaults = {"dataset": "Rows", "made_at": "train.py:3", "sampler": "Shuffler", "batch_size": BATCH_SIZE}
        self.setup = Setup(workers=workers, cores=cores, **{**defaults, **setup})
        self.stats = Stats()
        self.stats.tasks.workers = workers
        self.now = 100.0
        self._sampler_seconds = 0.0

    def epochs(self, count, between=0.0, **options):
        """Adds several like epochs, with `between` seconds after each."""
        for _ in range(count):
            self.epoch(**options)
            self.now += between
        return self

    def epoch(
        self,
        batches=100,
        step=0.01,
        start=0.02,
        imports=0.0,
        stop=0.01,
        ends=True,
        pause=None,
        sampler=0.0,
        handover=1e-5,
        **costs,
    ):
        """Adds an epoch in which the workers take turns, and each has two batches ahead. All times are in seconds.

        `start`, `imports` and `stop` are paid once, if there are workers. `step`, `sampler`, `handover` and the `costs`
        of `_load` are paid for each batch. `pause` maps the number of a step to its extra time.
        """
        workers = self.setup.workers
        pause = pause or {}
        self.stats.iter_calls += 1
        if workers and start:
            self.stats.steps.worker_starts.append(WorkerStart(self.now + start + imports, imports))
        self._call(STARTED, until=self.now + (start if workers else 0.0))

        free_at = [self.now + imports] * workers
        ready_at = []
        for number in range(batches):
            if workers:
                for ahead in range(len(ready_at), min(batches, number + 2 * workers)):
                    worker = ahead % workers
                    free_at[worker] = self._load(ahead, worker, max(free_at[worker], self.now), **costs)
                    ready_at.append(free_at[worker])
            else:
                ready_at.append(self._load(number, 0, self.now, **costs))
            self._sampler_seconds += sampler
            self._call(DELIVERED, until=max(ready_at[number], self.now) + sampler + handover)
            self.now += step + pause.get(number, 0.0)
        if ends:
            self._call(ENDED, until=self.now + (stop if workers else 0.0))
        return self

    def memory(self, *sizes):
        """Gives each worker these readings of its private bytes, a tenth of a second apart."""
        for worker in range(self.setup.workers):
            for tenths, size in enumerate(sizes):
                notes = Notes([], [], int(size), 1, None)
                trace = Trace(worker, ended=0.0, seconds=0.0, queued=0.0, warm=True, notes=notes, stream=None)
                self.stats.tasks.add(trace, samples=0, cpu=0.0, collating=0.0, ended=100.0 + tenths / 10)
        return self

    def report(self):
        return Report(diagnose(self.setup, self.stats))

    def kinds(self):
        return [finding.kind for finding in self.report().findings]

    def first(self):
        return self.report().findings[0]

    def _call(self, kind, until):
        asked = self.now
        self.now = max(self.now, until)
        self.stats.steps.add([(kind, asked, self.now, self._sampler_seconds)])

    def _load(self, number, worker, began, cpu=1e-4, blocked=0.0, queued=0.0, collate=0.0, slow=None):
        """Adds the task for one batch, and returns when it ends. `slow` maps an index to its extra time."""
        slow = slow or {}
        keys = range(number * BATCH_SIZE, (number + 1) * BATCH_SIZE)
        long_samples = [(key, slow[key]) for key in keys if key in slow]
        seconds = cpu + blocked + queued + collate + sum(extra for _, extra in long_samples)
        per_sample = (cpu + blocked) / BATCH_SIZE
        if per_sample > LONG_SECONDS:
            long_samples = [(key, per_sample + slow.get(key, 0.0)) for key in keys]
        locations = [(LOADING, 1), (COLLATING, 1 if collate > 0 else 0)]
        notes = Notes(locations, long_samples, None, None, None)
        warm = number >= max(1, self.setup.workers)
        trace = Trace(worker, ended=0.0, seconds=seconds, queued=queued, warm=warm, notes=notes, stream=None)
        self.stats.tasks.add(trace, samples=BATCH_SIZE, cpu=cpu + collate, collating=collate, ended=began + seconds)
        return began + seconds
