"""Copies a batch, for sources that write their next batch over the one that they returned."""

import copy
from typing import Any

import numpy as np
import torch

from unstall._datasets.encoding import copy_image, is_image
from unstall._transport.device import openmp
from unstall._transport.device.nested import map_contents
from unstall._transport.pickling import is_plain


def copy_batch(batch: Any) -> Any:
    """Copy a batch with its tensors and arrays, on the calling thread alone."""
    with openmp.one_thread():
        return map_contents(batch, on_tensor=_copy_tensor, on_array=_copy_array)


def _copy_array(array: Any) -> Any:
    if isinstance(array, memoryview):
        view = np.array(array).data
        return view.toreadonly() if array.readonly else view
    if is_image(array):
        return copy_image(array)
    return copy.deepcopy(array)


def _copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The copy of a leaf is a leaf too, and it has the attributes that were set on the original."""
    if tensor.requires_grad and tensor.is_leaf:
        clone = _copy_elements(tensor.detach()).requires_grad_()
    else:
        clone = _copy_elements(tensor)
    if vars(tensor):
        vars(clone).update({**vars(tensor), **vars(clone)})  # those that a subclass has set on the clone stay
    return clone


def _copy_elements(tensor: torch.Tensor) -> torch.Tensor:
    """The copy of a pinned tensor is pinned, or the user's ``non_blocking`` copy to the GPU would block."""
    if not _is_pinned(tensor):
        return tensor.clone()
    if is_plain(tensor):
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.clone().pin_memory()


def _is_pinned(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_pinned()
    except Exception:  # in a fork, which cannot call CUDA; or a subclass that supports only some operations
        return False
