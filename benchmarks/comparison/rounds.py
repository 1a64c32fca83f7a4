"""Runs a scenario's contenders in turn, round after round, so that a machine's drift falls on all alike."""

import functools
import gc
import importlib
import time

import torch
from memory import megabytes

import unstall

from . import isolation, results
from .data import MissingData

SETTLE_SECONDS = 0.2  # for a loader to fill its buffers, before its memory is read


def run(scenario, scratch, rounds, duration, timeout):
    """Yields the scenario's record after each round. A contender that fails is not run again."""
    start, record = time.monotonic(), results.new_record(scenario, duration)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        dataset, step = scenario.dataset(scratch), scenario.step()
    except (MissingData, ImportError) as error:
        record["left_out"] = {"all": str(error)}
        yield record
        return
    makers = _installed(scenario.contenders, record["left_out"])
    gc.collect()
    gc.freeze()  # or a collection in one contender's turn would go through every library that the others imported
    for number in range(rounds or scenario.rounds):
        names = list(makers)
        for name in names[::-1] if number % 2 else names:
            make = functools.partial(makers[name], dataset, scenario.job)
            try:
                figures = _measure(scenario, number, make, step, duration, timeout)
            except isolation.Failed as error:
                record["failed"][name] = str(error)
                del makers[name]
                continue
            for figure in scenario.figures[:1] if name == results.LIMIT else scenario.figures:
                record["rounds"].setdefault(name, {}).setdefault(figure, []).append(figures[figure])
        record["seconds"] = round(time.monotonic() - start, 1)
        yield record
    gc.unfreeze()


def _installed(contenders, left_out):
    unstall.DataLoader, unstall.prefetch  # noqa: B018 (imported before any clock starts, as the peers are)
    makers = {}
    for name, contender in contenders.items():
        try:
            for module in contender.modules:
                importlib.import_module(module)
        except ModuleNotFoundError as error:
            left_out[name] = f"{error.name} is not installed"
        except Exception as error:
            left_out[name] = f"cannot be imported: {error}"
        else:
            makers[name] = contender.make
    return makers


def _measure(scenario, seed, make, step, duration, timeout):
    def work():
        torch.set_num_threads(1)  # a fork drops torch's pool, and a peer's threads would race to make it again
        torch.manual_seed(seed)
        return scenario.protocol(make, scenario.job, step, duration)

    before = megabytes() if "memory" in scenario.figures else None
    with isolation.running(work, timeout) as figures:
        if before is not None:
            time.sleep(SETTLE_SECONDS)
            try:
                figures["memory"] = megabytes() - before
            except (OSError, KeyError) as error:
                raise isolation.Failed(f"a process ended while its memory was read: {error!r}") from error
    return figures
