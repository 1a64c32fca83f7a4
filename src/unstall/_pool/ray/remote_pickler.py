"""How each kind of object in a dataset is pickled for workers on other machines."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np
import ray
import ray.cloudpickle
import torch
import xxhash

from unstall._inspect import kinds
from unstall._pool.dataset_pickler import PROTOCOL, DatasetPickler, must_be_inherited


class _LocalOnlyError(TypeError):
    """An object, such as a lock between processes, works only on the machine where it was made."""


class RemotePickler(DatasetPickler):
    """A `DatasetPickler` that leaves nothing for a process to inherit, or to find in the main script.

    Attributes:
        inherited: Only Ray's own handles, which travel as arguments of a call.
        copied: The tensors and arrays in shared memory, of which actors get only a copy.
    """

    REFUSAL = (
        "Ray workers need a pickled copy of the dataset, collate_fn and worker_init_fn, but {part} cannot be sent to "
        "another machine: {error}. Open such things lazily, in __getitem__ or worker_init_fn, and keep state that "
        "workers share in a Ray actor."
    )

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.copied: list[Any] = []

    def reduce_shared(self, value: Any) -> Any:
        if isinstance(value, ray.ObjectRef | ray.actor.ActorHandle):  # Ray must see them, to count their users
            return self.reduce_inherited(value)
        if must_be_inherited(value):
            can_be_copied = isinstance(value, torch.Tensor) and value.is_cpu
            if not can_be_copied:
                raise _LocalOnlyError(f"a {type(value).__name__} works only on the machine where it was made")
        if isinstance(value, torch.Tensor | np.ndarray) and _is_in_shared_memory(value):
            self.copied.append(value)
        return NotImplemented

    def is_importable(self, definition: Any) -> bool:
        return False


def _is_in_shared_memory(tensor_or_array: Any) -> bool:
    if torch.is_tensor(tensor_or_array):
        return must_be_inherited(tensor_or_array)
    return kinds.sharing_of(tensor_or_array) is kinds.Kind.LIVE


def pickled_digest(value: Any) -> int | None:
    """A digest of a value's pickle, to compare it between machines. None if it cannot be pickled."""
    digest = xxhash.xxh3_128()
    try:
        RemotePickler(types.SimpleNamespace(write=digest.update), PROTOCOL).dump(value)
    except _LocalOnlyError:
        # If it were left out, each actor would make its own, and share nothing. With a digest it is pickled along with
        # the dataset, which raises the error.
        return 0
    except Exception:
        return None
    return digest.intdigest()


@contextlib.contextmanager
def pickling_by_value_as_ray_does() -> Iterator[None]:
    """Within this, modules that the user has registered with Ray to be pickled by value are pickled so here too.

    Ray's copy of cloudpickle has its own list of them.
    """
    rays_cloudpickle: Any = ray.cloudpickle.cloudpickle
    names = rays_cloudpickle.list_registry_pickle_by_value() - cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as undo:
        for name in names:
            module = sys.modules.get(name)
            if module is not None:
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
