"""Records of runs that never happened: torch's loader on a made-up clock, with no process and no sleep."""

from unstall._doctor.recording.records import LONG_SECONDS, CodeLocation, Notes, Setup, Trace, WorkerStart
from unstall._doctor.recording.stats import Stats
from unstall._doctor.recording.steps import DELIVERED, ENDED, STARTED
from unstall._doctor.report import report_on

SIZE = 8
LOADING, COLLATING = (
    CodeLocation(False, "data.py:7 in __getitem__", "Decode"),
    CodeLocation(True, "data.py:30 in pad", None),
)


class Run:
    """All times are seconds for each batch. `slow` gives the extra seconds of an index, and `pause` those of a step."""

    def __init__(self, workers=2, cores=8, **setup):
        defaults = {"dataset": "Rows", "made_at": "train.py:3", "sampler": "Shuffler", "batch_size": SIZE}
        self.setup = Setup(workers=workers, cores=cores, **{**defaults, **setup})
        self.stats, self.now, self.sampled = Stats(), 100.0, 0.0
        self.stats.tasks.workers = workers

    def call(self, kind, until):
        asked, self.now = self.now, max(self.now, until)
        self.stats.steps.add([(kind, asked, self.now, self.sampled)])

    def epochs(self, count, between=0.0, **options):
        for _ in range(count):
            self.epoch(**options)
            self.now += between
        return self

    def epoch(self, batches=100, step=0.01, start=0.02, imports=0.0, stop=0.01, ends=True, pause=None, **costs):
        workers, sampler, handover = self.setup.workers, costs.pop("sampler", 0.0), costs.pop("handover", 1e-5)
        self.stats.passes += 1
        if workers and start:
            self.stats.steps.births.append(WorkerStart(self.now + start + imports, imports))
        self.call(STARTED, self.now + (start if workers else 0.0))
        free, ready, ahead = [self.now + imports] * workers, [], 2 * workers
        for number in range(batches):
            while workers and len(ready) < min(batches, number + ahead):
                worker = len(ready) % workers
                free[worker] = self.load(len(ready), worker, max(free[worker], self.now), **costs)
                ready.append(free[worker])
            until = ready[number] if workers else self.load(number, 0, self.now, **costs)
            self.sampled += sampler
            self.call(DELIVERED, max(until, self.now) + sampler + handover)
            self.now += step + (pause or {}).get(number, 0.0)
        if ends:
            self.call(ENDED, self.now + (stop if workers else 0.0))
        return self

    def load(self, number, worker, began, cpu=1e-4, blocked=0.0, queued=0.0, collate=0.0, slow=None):
        long = [(key, slow[key]) for key in range(number * SIZE, (number + 1) * SIZE) if key in (slow or {})]
        seconds = cpu + blocked + queued + collate + sum(extra for _, extra in long)
        if (each := (cpu + blocked) / SIZE) > LONG_SECONDS:
            long = [(key, each + (slow or {}).get(key, 0.0)) for key in range(number * SIZE, (number + 1) * SIZE)]
        notes = Notes([(LOADING, 1), (COLLATING, int(collate > 0))], long, None, None, None)
        trace = Trace(worker, 0.0, seconds, queued, number >= max(1, self.setup.workers), notes, None)
        self.stats.tasks.add(trace, SIZE, cpu + collate, collate, began + seconds)
        return began + seconds

    def memory(self, *sizes):
        for worker in range(self.setup.workers):
            for second, size in enumerate(sizes):
                trace = Trace(worker, 0.0, 0.0, 0.0, True, Notes([], [], int(size), 1, None), None)
                self.stats.tasks.add(trace, 0, 0.0, 0.0, 100.0 + second / 10)
        return self

    def report(self):
        return report_on(self.setup, self.stats)

    def kinds(self):
        return [finding.kind for finding in self.report().findings]

    def first(self):
        return self.report().findings[0]
