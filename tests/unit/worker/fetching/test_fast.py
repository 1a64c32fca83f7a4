"""A fast fetcher gives the usual batch, or else declines."""

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from unstall._worker.fetching.fast import fast_fetcher_for


class Subclass(TensorDataset):
    pass


def test_it_gives_the_batch_of_a_subset_of_a_tensor_dataset():
    dataset = Subset(TensorDataset(torch.arange(5), torch.arange(5) * 10), [4, 2, 0])
    batch = fast_fetcher_for(dataset, default_collate).fetch([0, 2])
    assert [field.tolist() for field in batch] == [[4, 0], [40, 0]]


@pytest.mark.parametrize(
    ("dataset", "collate_fn"),
    [
        pytest.param(torch.arange(4), list, id="another collate_fn"),
        pytest.param([0, 1], default_collate, id="a list"),
        pytest.param(Subclass(torch.arange(4)), default_collate, id="a subclass"),
        pytest.param(torch.ones(2, 3).T, default_collate, id="not contiguous"),
        pytest.param(torch.ones(2, requires_grad=True), default_collate, id="requires a gradient"),
        pytest.param(np.array(["a", "b"]), default_collate, id="strings"),
    ],
)
def test_there_is_none_where_it_might_not_be_exact(dataset, collate_fn):
    assert fast_fetcher_for(dataset, collate_fn) is None


@pytest.mark.parametrize("dataset", [torch.arange(4), np.arange(4)], ids=["tensor", "array"])
@pytest.mark.parametrize("keys", [[], [0, -1], [0, 4], [0, 2**70], [0, 1.0], [True], ["a"], [(0, 1)]], ids=str)
def test_it_declines_unusual_keys(dataset, keys):
    assert fast_fetcher_for(dataset, default_collate).fetch(keys) is None


def test_a_frozen_copy_serves_what_it_declines_from_the_same_data():
    tensor = torch.arange(4)
    frozen = fast_fetcher_for(Subset(tensor, [3, 1]), default_collate).frozen()
    tensor += 100
    assert frozen.fetch([0, 1]).tolist() == [3, 1]
    assert frozen.fetch([2]) is None
    assert frozen.dataset()[-1].item() == 1
