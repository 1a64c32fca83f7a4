"""Lets spawned workers open the main process's GPU memory, for a dataset that holds CUDA tensors.

torch's own way serves one receiver: that cannot pass the tensor on, and the memory stays in use until it has said that
it is done. Here one pickle serves any number of workers, and they may be killed. So workers say nothing, and the
main process keeps the memory in use until none is left.
"""

import weakref
from multiprocessing.util import Finalize
from typing import Any

import torch

from unstall import _torch

# By the id of the storage. A dataset gets the same shares at each epoch, and so its loader keeps its fork server.
_shares_by_storage: "weakref.WeakValueDictionary[int, GpuMemoryShare]" = weakref.WeakValueDictionary()


class GpuMemoryShare:
    """Keeps one CUDA storage's memory in use for as long as it lives. Whatever starts the workers owns it.

    It is pickled as None, so it can be among the things that a new process inherits without starting CUDA there.
    """

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage
        self._handles: list[_torch.CudaShare] = []
        Finalize(self, _release, (storage, self._handles), exitpriority=0)  # at exit, after the workers have stopped

    def reduce_storage(self) -> tuple[Any, ...]:
        """Say, as ``__reduce__`` would, how a worker opens the storage.

        The worker waits for the GPU work that the main process has queued by the time of this call.
        """
        handle = _torch.share_cuda_storage(self._storage)
        self._handles.append(handle)
        return _torch.open_cuda_storage, (handle,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def share_of(storage: torch.UntypedStorage) -> GpuMemoryShare:
    """The share that the storage has already, or else a new one. The caller must keep it while there are workers."""
    share = _shares_by_storage.get(id(storage))
    if share is None:
        share = GpuMemoryShare(storage)
        _shares_by_storage[id(storage)] = share
    return share


def _release(_storage: torch.UntypedStorage, handles: list[_torch.CudaShare]) -> None:
    # The storage is an argument so that it outlives its handles. If it did not, torch would free the memory only later.
    for handle in handles:
        _torch.release_cuda_share(handle)
