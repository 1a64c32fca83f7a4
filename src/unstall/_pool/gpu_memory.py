"""Lets spawned workers open the trainer's GPU memory, for a dataset that holds CUDA tensors.

torch's own way serves one receiver: that cannot pass the tensor on, and the memory stays in use until it has said that
it is done. Here one pickle serves any number of workers, and they may be killed. So workers say nothing, and the
trainer keeps the memory in use until none is left.
"""

import weakref
from multiprocessing.util import Finalize
from typing import Any

import torch

from unstall import _torch

# By the id of the storage. A dataset gets the same loans at each epoch, and so its loader keeps its nursery.
_loans: "weakref.WeakValueDictionary[int, GpuMemoryShare]" = weakref.WeakValueDictionary()


class GpuMemoryShare:
    """Keeps one CUDA storage's memory in use for as long as it lives. Whatever starts the workers owns it.

    It is pickled as None, so it can be among the things that a new process inherits without starting CUDA there.
    """

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage
        self._shares: list[_torch.CudaShare] = []
        Finalize(self, _release, (storage, self._shares), exitpriority=0)  # at exit, after the workers have stopped

    def reduce_storage(self) -> tuple[Any, ...]:
        """How a worker gets the storage. It waits for the GPU work that the trainer has queued by now."""
        share = _torch.share_cuda_storage(self._storage)
        self._shares.append(share)
        return _torch.open_cuda_storage, (share,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def loan_of(storage: torch.UntypedStorage) -> GpuMemoryShare:
    loan = _loans.get(id(storage))
    if loan is None:
        loan = GpuMemoryShare(storage)
        _loans[id(storage)] = loan
    return loan


def _release(_storage: torch.UntypedStorage, shares: list[_torch.CudaShare]) -> None:
    """It is given the storage so that this outlives its shares. If not, torch would free the memory only later."""
    for share in shares:
        _torch.release_cuda_share(share)
