"""Settings and cursors for the tests of sampling, made without a loader."""

import types

import torch
from torch.utils import data

from unstall._sampling.cursor import SamplerCursor

from fakes import make_settings


def settings_for(sampler, batch_size=2, workers=0, **changes):
    """As a loader would have them. With a batch size of None, the sampler's indices are not batched."""
    batched = batch_size is not None
    settings = make_settings(
        dataset=range(100),
        index_sampler=data.BatchSampler(sampler, batch_size, drop_last=False) if batched else sampler,
        batched=batched,
        batch_size=batch_size,
        workers=workers,
        read_ahead=2 * workers,
    )
    return settings._replace(**changes)


def new_timing():
    return types.SimpleNamespace(sampler_seconds=0.0, wants_indices=False)


def started_cursor(settings, history, resumed=None):
    cursor = SamplerCursor(settings, history, new_timing(), None, resumed)
    cursor.start()
    return cursor


def take(cursor, count=None):
    """Deliver so many batches, or all that are left, reading as an executor does. Returns their keys."""
    batches = []
    while len(batches) != count:
        cursor.advance()
        if not cursor.window:
            break
        batches.append(cursor.window[0].keys)
        cursor.deliver(cursor.window[0])
    return batches


def window_of(cursor):
    return [request.keys for request in cursor.window]


def count_draws(monkeypatch):
    """Returns a list that gets the length of each order that is drawn from now on."""
    sizes = []

    def counted(draw):
        def call(*args, **kwargs):
            order = draw(*args, **kwargs)
            sizes.append(len(order))
            return order

        return call

    for name in ("randperm", "multinomial"):
        monkeypatch.setattr(torch, name, counted(getattr(torch, name)))
    return sizes
