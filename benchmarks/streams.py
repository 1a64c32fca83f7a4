"""What states, ending with the other ranks, and a new epoch cost for a stream. Run it with nothing else busy.

python benchmarks/streams.py [tokens] [uneven] [epochs] [--rounds N] [--scale X]
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import random
import socket
import statistics
import sys
import time
import warnings

import numpy as np
import torch
from torch import distributed
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import unstall

BUFFER_ROWS, ROW_TOKENS = 200, 1024
STEP_SECONDS = 0.02
TOKEN_LOADERS = {
    "torch": data.DataLoader,
    "torchdata": StatefulDataLoader,
    "torchdata, a state every 1,000 steps": functools.partial(StatefulDataLoader, snapshot_every_n_steps=1000),
    "unstall": unstall.DataLoader,
}


class Tokens(data.IterableDataset):
    """Packs documents into rows, and shuffles those through a buffer. The buffer is in its state, as lists."""

    def __init__(self):
        self.document, self.left_over, self.buffer, self.random = 0, [], [], random.Random(0)

    def __iter__(self):
        worker = data.get_worker_info()
        while True:
            while len(self.left_over) < ROW_TOKENS:
                generator = np.random.default_rng((worker.id if worker else 0, self.document))
                self.left_over += generator.integers(50_000, size=generator.integers(100, 900)).tolist()
                self.document += 1
            self.buffer.append(self.left_over[:ROW_TOKENS])
            del self.left_over[:ROW_TOKENS]
            if len(self.buffer) > BUFFER_ROWS:
                yield torch.tensor(self.buffer.pop(self.random.randrange(BUFFER_ROWS)))

    def state_dict(self):
        buffers = {"left_over": list(self.left_over), "buffer": list(self.buffer)}
        return {"document": self.document, "random": self.random.getstate(), **buffers}

    def load_state_dict(self, state):
        self.document, self.left_over, self.buffer = state["document"], state["left_over"], state["buffer"]
        self.random.setstate(state["random"])


class Numbers(data.IterableDataset):
    """Each worker gives its share of so many numbers."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        worker = data.get_worker_info()
        return iter(range(worker.id, self.count, worker.num_workers) if worker else range(self.count))


def token_rate(make, workers, seconds):
    """Batches a second, after the buffers have filled."""
    batches = iter(make(Tokens(), 8, num_workers=workers))
    list(itertools.islice(batches, 8))
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        next(batches)
        count += 1
    return count / (time.perf_counter() - start)


def compare(title, cases, rounds, digits):
    """Runs the cases in turn, and prints the median of each, and that of its ratio to the first in the same round."""
    results = [{name: case() for name, case in cases.items()} for _ in range(rounds)]
    print(title)
    for name in cases:
        values = [result[name] for result in results]
        ratios = [result[name] / next(iter(result.values())) for result in results]
        spread = f"({min(ratios):.3f} to {max(ratios):.3f})"
        print(f"  {name:<38}{statistics.median(values):>9.{digits}f}  {statistics.median(ratios):.3f} {spread}")


def tokens(rounds, scale):
    for workers in (2, 0):
        cases = {name: functools.partial(token_rate, make, workers, 3 * scale) for name, make in TOKEN_LOADERS.items()}
        compare(f"tokens, {workers} workers: batches a second", cases, rounds, digits=0)


def step_milliseconds(workers, uneven, steps):
    """The mean time of a step on two ranks. It sleeps for the model, and sums a tensor for the gradients."""
    loader = unstall.DataLoader(Numbers(10**9), 8, num_workers=workers, uneven=uneven)
    gradients, times = torch.ones(1), []
    for _ in itertools.islice(loader, 10 + steps):
        time.sleep(STEP_SECONDS)
        distributed.all_reduce(gradients.fill_(1))
        times.append(time.perf_counter())
    return 1e3 * (times[-1] - times[9]) / steps


def uneven_on_rank(rank, port, rounds, scale):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    listener = socket.create_server(("127.0.0.1", port)) if rank == 0 else None  # or it would take every interface
    store = distributed.TCPStore("127.0.0.1", port, 2, rank == 0, master_listen_fd=listener and listener.detach())
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    with open(os.devnull if rank else 1, "w", closefd=bool(rank)) as output, contextlib.redirect_stdout(output):
        for workers in (1, 0):
            step = functools.partial(step_milliseconds, workers, steps=int(150 * scale))
            cases = {f"uneven={value!r}": functools.partial(step, value) for value in (None, "stop", "repeat")}
            compare(f"uneven, two ranks with {workers} workers each: ms a step", cases, rounds, digits=2)
    distributed.barrier()
    distributed.destroy_process_group()


def uneven(rounds, scale):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=uneven_on_rank, args=(rank, port, rounds, scale)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0


def boundary_milliseconds(make, count):
    """The time that an epoch of 16 steps spends outside its steps."""
    loader = make(Numbers(128), 8, num_workers=2)
    waits = []
    for _ in range(2 + count):
        start, in_steps = time.perf_counter(), 0.0
        for _ in loader:
            step_start = time.perf_counter()
            time.sleep(STEP_SECONDS)
            in_steps += time.perf_counter() - step_start
        waits.append(time.perf_counter() - start - in_steps)
    return 1e3 * statistics.median(waits[2:])


def epochs(rounds, scale):
    makers = {"torch": data.DataLoader, "unstall": unstall.DataLoader}
    cases = {name: functools.partial(boundary_milliseconds, make, int(5 * scale) + 1) for name, make in makers.items()}
    compare("epochs, 2 workers: ms of waiting in an epoch", cases, rounds, digits=1)


def main():
    parts = {part.__name__: part for part in (tokens, uneven, epochs)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=5, metavar="N")
    parser.add_argument("--scale", type=float, default=1.0, metavar="X", help="of the length of each run")
    options = parser.parse_args()
    if not set(options.parts) <= parts.keys():
        parser.error(f"the parts are {', '.join(parts)}")
    warnings.filterwarnings("ignore", "This DataLoader will create|'set_vital' is deprecated")
    torch.set_num_threads(1)
    for name in options.parts or parts:
        parts[name](options.rounds, options.scale)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
