"""The dataset on its way to other machines: one object in Ray's store, and then one file on each node."""

import contextlib
import io
import os
import sys
import types
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import psutil
import ray
import ray.cloudpickle
import torch
import xxhash

from unstall._inspect import kinds, module_globals
from unstall._pool import pickled_dataset
from unstall._pool.ray import node_checks
from unstall._transport.files import SharedFile
from unstall._transport.memory import view_of
from unstall._transport.messages import UserObjects
from unstall._transport.rendezvous import agree_on_file

# These describe the trainer's machine, or its place in the cluster.
_LOCAL_VARIABLES = ("HOME", "HOSTNAME", "PWD", "TMPDIR")
_LOCAL_ENDINGS = ("PATH", "_VISIBLE_DEVICES")
_UNPACKING_SECONDS = 60.0  # after so long, an actor stops waiting for its neighbour and writes the file too


class _LocalOnlyError(TypeError):
    pass


class _RemotePickler(pickled_dataset.DatasetPickler):
    """Leaves nothing for a process to inherit, or to find in the main script."""

    REFUSAL = (
        "Ray workers need a pickled copy of the dataset, collate_fn and worker_init_fn, but {part} cannot be sent to "
        "another machine: {error}. Open such things lazily, in __getitem__ or worker_init_fn, and keep state that "
        "workers share in a Ray actor."
    )

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.copied: list[Any] = []  # shared memory, of which actors get only a copy

    def reduce_shared(self, value: Any) -> Any:
        if isinstance(value, ray.ObjectRef | ray.actor.ActorHandle):  # Ray must see them, to count their users
            return self.inherit(value)
        if pickled_dataset.must_be_inherited(value) and not (isinstance(value, torch.Tensor) and value.is_cpu):
            raise _LocalOnlyError(f"a {type(value).__name__} works only on the machine where it was made")
        if isinstance(value, torch.Tensor | np.ndarray) and _is_live(value):
            self.copied.append(value)
        return NotImplemented

    def is_importable(self, definition: Any) -> bool:
        return False


def _pickled_digest(value: Any) -> int | None:
    digest = xxhash.xxh3_128()
    try:
        _RemotePickler(types.SimpleNamespace(write=digest.update), 5).dump(value)
    except _LocalOnlyError:
        return 0  # each actor would make its own, and share nothing: packing it raises the error
    except Exception:
        return None
    return digest.intdigest()


@contextlib.contextmanager
def _as_ray_pickles() -> Iterator[None]:
    """Ray's copy of cloudpickle has its own list of the modules that users want sent whole."""
    rays: Any = ray.cloudpickle.cloudpickle
    names = rays.list_registry_pickle_by_value() - cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as undo:
        for module in filter(None, map(sys.modules.get, names)):
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _is_live(value: Any) -> bool:
    return (
        pickled_dataset.must_be_inherited(value)
        if torch.is_tensor(value)
        else kinds.sharing_of(value) is kinds.Kind.LIVE
    )


def _digest(values: list[Any]) -> int:
    digest = xxhash.xxh3_128()
    for value in values:
        if torch.is_tensor(value):
            storage = value.untyped_storage()
            digest.update(view_of(storage.data_ptr(), storage.nbytes()))
        else:
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return digest.intdigest()


def _is_local(variable: str) -> bool:
    return variable in _LOCAL_VARIABLES or variable.endswith(_LOCAL_ENDINGS) or variable.startswith("RAY_")


class ProgramSettings(NamedTuple):
    """What the trainer's program has set up around the dataset."""

    variables: dict[str, str | None]
    folder: str | None
    dtype: torch.dtype

    @classmethod
    def of_trainer(cls) -> "ProgramSettings":
        """The variables that it was started with are its machine's, and may be secrets: they stay here."""
        first: dict[str, str] = {}
        with contextlib.suppress(psutil.Error):
            first = psutil.Process().environ()
        first = first if "PATH" in first else _IMPORTED_WITH  # a new process title can overwrite them
        variables = {
            name: os.environ.get(name)
            for name in {*first, *os.environ}
            if first.get(name) != os.environ.get(name) and not _is_local(name)
        }
        try:
            folder = os.getcwd()
        except OSError:
            folder = None
        return cls(variables, folder, torch.get_default_dtype())

    def adopt(self) -> None:
        """In the actor. What its ``runtime_env`` says comes first."""
        chosen = ray.get_runtime_context().runtime_env
        for name, value in self.variables.items():
            if name in chosen.get("env_vars", {}):
                continue
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if self.folder is not None and not chosen.get("working_dir"):
            with contextlib.suppress(OSError):
                os.chdir(self.folder)
        torch.set_default_dtype(self.dtype)


_IMPORTED_WITH = dict(os.environ)


class Label(NamedTuple):
    name: str
    surroundings: ProgramSettings
    manifest: module_globals.Manifest
    expected: node_checks.Expected


class RemoteDataset:
    def __init__(self, user_objects: UserObjects) -> None:
        file, reached, surroundings = io.BytesIO(), module_globals.reach(user_objects), ProgramSettings.of_trainer()
        with _as_ray_pickles():
            manifest, values = module_globals.gather(reached, _pickled_digest)
            pickler = pickled_dataset.PickledDataset(user_objects, file, _RemotePickler, values).pickler
        assert isinstance(pickler, _RemotePickler)
        kept_back = {name for name in os.environ if name not in surroundings.variables and not _is_local(name)}
        self.label = Label(
            uuid.uuid4().hex, surroundings, manifest, node_checks.Expected.of_trainer(reached, kept_back)
        )
        self.data = ray.put(np.frombuffer(file.getbuffer(), np.uint8))
        self.handles = pickler.inherited
        self._copied, self._digest = pickler.copied, _digest(pickler.copied)

    def is_stale(self) -> bool:
        """Whether shared memory has changed. Local workers would see that, so the watch does not look."""
        return _digest(self._copied) != self._digest


def unpack(label: Label, data: Any, handles: list[Any]) -> tuple[UserObjects, SharedFile]:
    """The store's copy is read-only, so a node's actors share a file, whose pages they copy only to write to them.

    Later actors find the file for as long as the caller keeps it.
    """
    file = agree_on_file(label.name, SharedFile.create(f"unstall-dataset-{label.name}"), lambda _: True)
    with file.claim(0, _UNPACKING_SECONDS):
        if file.size() < data.nbytes:
            file.write(0, data.data)
    user_objects, values = pickled_dataset.unload_with_extras(file.descriptor, handles)
    module_globals.restore(label.manifest, values, _pickled_digest)
    return user_objects, file
