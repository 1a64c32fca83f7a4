"""Errors that say where the fault lies."""

import collections
import functools
import sqlite3
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

import unstall

from toys import Apply, slowly

Pair = collections.namedtuple("Pair", ["image", "boxes"])


@pytest.mark.parametrize(("workers", "seconds"), [(0, 0), (1, 0), (2, 0.002)], ids=["inline", "whole", "parts"])
@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        ({"mask": torch.ones(2)}, {"mask": torch.ones(3)}, r"sample\['mask'\] is a tensor of shape \[2\].*\[3\]"),
        ((0, {"a": np.ones((9000, 2))}), (0, {"a": np.ones((9000, 1))}), r"sample\[1\]\['a'\] is an array.*1\]"),
        (Pair(0, [1, 2]), Pair(0, [1]), r"sample\.boxes is a sequence of length 2.*length 1"),
        ({"a": 1, "b": 2}, {"a": 1}, r"keys \['a', 'b'\].*keys \['a'\]"),
        ({"label": 1}, {"label": None}, r"sample\['label'\] is a number.*None"),
    ],
    ids=["shape", "nested", "length", "keys", "none"],
)
def test_a_mismatch_names_the_field_and_the_indices(usual, odd, words, workers, seconds):
    dataset = Apply(80, slowly(lambda index: odd if index == 77 else usual, seconds))
    with pytest.raises(RuntimeError, match=f"{words} at dataset index 77"):
        list(unstall.DataLoader(dataset, 40, num_workers=workers))


def test_a_mismatch_is_explained_in_a_stream_and_under_a_wrapping_collate_fn():
    class Ragged(data.IterableDataset):
        def __iter__(self):
            return iter([torch.ones(2), torch.ones(2), torch.ones(1)])

    with pytest.raises(RuntimeError, match=r"\[1\] at item 2 of the batch"):
        list(unstall.DataLoader(Ragged(), 3, num_workers=1))
    with pytest.raises(RuntimeError, match=r"\[1\] at dataset index 2"):
        list(unstall.DataLoader(list(Ragged()), 3, collate_fn=lambda rows: data.default_collate(rows) * 2))


def test_other_errors_of_a_collation_keep_their_type():
    with pytest.raises(ZeroDivisionError):
        list(unstall.DataLoader([torch.ones(1), torch.ones(2)], 2, collate_fn=lambda _: 1 / 0))
    with pytest.raises(TypeError, match="default_collate"):
        list(unstall.DataLoader([object(), object()], 2))


class Rows(Apply):
    def __init__(self, **attributes):
        super().__init__(4)
        vars(self).update(attributes)


def with_back_reference():
    dataset = Rows()
    dataset.helper = Rows(owner=dataset)
    dataset.lock = threading.Lock()
    return dataset


def closure_over(lock):
    return lambda index: lock


@pytest.mark.parametrize(
    ("options", "path"),
    [
        (lambda conn: {"dataset": data.Subset(Rows(conn=conn), [0])}, r"dataset\.dataset\.conn \(a sqlite3"),
        (lambda conn: {"dataset": Rows(by={"a": [1, conn]})}, r"dataset\.by\['a'\]\[1\] "),
        (lambda conn: {"dataset": with_back_reference()}, r"dataset\.lock "),
        (lambda conn: {"dataset": Rows(function=closure_over(conn))}, r"dataset\.function -> lock "),
        (lambda conn: {"dataset": Rows(), "collate_fn": functools.partial(max, key=conn)}, r"collate_fn\.keywords"),
    ],
)
def test_what_cannot_be_pickled_is_named_by_its_path_at_once(options, path):
    conn = sqlite3.connect(":memory:")
    with pytest.raises(TypeError, match=path):
        iter(unstall.DataLoader(**options(conn), num_workers=1, multiprocessing_context="spawn"))
    conn.close()
