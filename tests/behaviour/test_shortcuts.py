"""The workers' quicker ways to collate give the bits of the usual one."""

import numpy as np
import pytest
import torch
from torch.utils import data

import unstall
from unstall import _torch

from toys import epoch


def test_hooks_of_every_kind_are_seen():
    module, everywhere = torch.nn.Identity(), torch.nn.modules.module
    for register in (
        module.register_forward_hook,
        module.register_forward_pre_hook,
        everywhere.register_module_forward_hook,
        everywhere.register_module_forward_pre_hook,
    ):
        with register(print):
            assert _torch.is_hooked(module)
        assert not _torch.is_hooked(module)


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "samples",
    [
        [1, 2.5],
        [2.5, 1, True],
        [1, True],
        [True, 2],
        [1, np.int32(2)],
        [2**62, -(2**63)],
        [torch.ones(2), torch.arange(2)],
        [torch.tensor(1), torch.tensor(2)],
        [torch.ones(0, 2)] * 2,
        [torch.ones(2, 3).T, torch.ones(3, 2)],
        [torch.ones(1, 2, dtype=torch.bfloat16)] * 2,
        [np.ones(2, np.float32), np.ones(2)],
        [np.eye(2, dtype=np.uint8).T, np.eye(2, dtype=np.uint8)],
        [np.array([True]), np.array([False])],
        [np.array(1.5), np.array(2.5)],
        [("a", 1), ["b", 2]],
        [(torch.ones(2),) * 2, (torch.ones(2), torch.zeros(2))],
        [{"a": ["x", (1, b"y")], "b": ()}, {"a": ["z", (2, b"w")], "b": (), "extra": 1}],
    ],
    ids=str,
)
def test_fields_are_collated_as_in_torchs_workers(samples):
    ours, theirs = (make(samples * 3, len(samples), num_workers=1) for make in (unstall.DataLoader, data.DataLoader))
    assert epoch(ours) == epoch(theirs)
