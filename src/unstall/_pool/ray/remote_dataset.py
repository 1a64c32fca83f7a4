"""The dataset on its way to other machines: one object in Ray's store, and then one file on each node."""

import io
import uuid
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
import xxhash

from unstall._inspect import module_globals
from unstall._pool import pickled_dataset
from unstall._pool.ray.node_checks import NodeExpectations
from unstall._pool.ray.program_settings import ProgramSettings
from unstall._pool.ray.remote_pickler import RemotePickler, pickled_digest, pickling_by_value_as_ray_does
from unstall._transport.files import SharedFile
from unstall._transport.memory import view_of
from unstall._transport.messages import UserObjects
from unstall._transport.rendezvous import agree_on_file

# After so long, an actor stops waiting for another on its node to write the file, and writes it too.
_FILE_WAIT_SECONDS = 60.0


class DatasetMetadata(NamedTuple):
    """What an actor is told along with the dataset."""

    id: str  # by which the actors of a node find their common file
    settings: ProgramSettings
    globals_manifest: module_globals.GlobalsManifest
    expectations: NodeExpectations


class RemoteDataset:
    """The user's objects and globals, pickled into Ray's object store, where they stay for as long as this lives.

    A `RayLauncher` makes it, and the `ActorManager` of each of its pools keeps it, to start actors with.

    Attributes:
        data: Ray's reference to the bytes that `PickledDataset` wrote.
        handles: Ray's own handles that the dataset holds, which travel outside the pickle.
    """

    def __init__(self, user_objects: UserObjects) -> None:
        file = io.BytesIO()
        reachable = module_globals.reachable_objects(user_objects)
        settings = ProgramSettings.capture()
        with pickling_by_value_as_ray_does():
            manifest, global_values = module_globals.gather(reachable, pickled_digest)
            pickler = pickled_dataset.PickledDataset(user_objects, file, RemotePickler, extras=global_values).pickler
        assert isinstance(pickler, RemotePickler)
        expectations = NodeExpectations.capture(reachable, settings.withheld_variables())
        self.metadata = DatasetMetadata(uuid.uuid4().hex, settings, manifest, expectations)
        self.data = ray.put(np.frombuffer(file.getbuffer(), np.uint8))
        self.handles = pickler.inherited
        self._copied = pickler.copied
        self._copied_digest = _digest_contents(pickler.copied)

    def is_stale(self) -> bool:
        """Whether shared memory that the actors have only a copy of has changed since.

        Local workers would see such a change, so change detection does not look for it.
        """
        return _digest_contents(self._copied) != self._copied_digest


def _digest_contents(tensors_and_arrays: list[Any]) -> int:
    digest = xxhash.xxh3_128()
    for value in tensors_and_arrays:
        if torch.is_tensor(value):
            storage = value.untyped_storage()
            digest.update(view_of(storage.data_ptr(), storage.nbytes()))
        else:
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return digest.intdigest()


def load(metadata: DatasetMetadata, data: Any, handles: list[Any]) -> tuple[UserObjects, SharedFile]:
    """In an actor, unpickle the user's objects and restore their globals. Also returns the node's file of them.

    The store's copy is read-only, so a node's actors share a file, whose pages they copy only to write to them.
    Later actors find the file for as long as the caller keeps it.
    """
    file = agree_on_file(metadata.id, SharedFile.create(f"unstall-dataset-{metadata.id}"), lambda _: True)
    with file.claim(0, _FILE_WAIT_SECONDS):
        if file.size() < data.nbytes:
            file.write(0, data.data)
    user_objects, global_values = pickled_dataset.load_with_extras(file.descriptor, handles)
    module_globals.restore(metadata.globals_manifest, global_values, pickled_digest)
    return user_objects, file
