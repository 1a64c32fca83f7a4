"""Pins each private name of torch that the loader relies on."""

import ast
import inspect
import pathlib
import pickle

import numpy as np
import torch
from torch.multiprocessing import reductions
from torch.utils import data

import unstall
from unstall import _torch
from unstall._transport.pickling import dumps

from ranks import on_ranks
from toys import Apply


def test_only_one_module_imports_private_parts_of_torch():
    for file in pathlib.Path(unstall.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch") and "._" in node.module:
                assert file.name == "_torch.py"


def test_worker_info(monkeypatch):
    monkeypatch.setattr(data._utils.worker, "_worker_info", None)
    _torch.publish_worker_info(1, 2, 3, "rows")
    info = data.get_worker_info()
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, "rows")


def test_numpy_seed():
    def first_draw(_samples):
        return data.get_worker_info().seed, np.random.random()

    ((seed, drawn),) = data.DataLoader([0], num_workers=1, collate_fn=first_draw)
    assert np.random.RandomState(_torch.numpy_worker_seed(seed, 0)).random() == drawn


def test_global_forward_hooks():
    everywhere = torch.nn.modules.module
    with everywhere.register_module_forward_pre_hook(print), everywhere.register_module_forward_hook(print):
        assert len(_torch.global_forward_hooks()) == 2
    assert _torch.global_forward_hooks() == []


def test_a_registered_collator_is_noticed_and_used(monkeypatch):
    assert _torch.is_default_collation(data.default_collate)
    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, torch.Tensor, lambda batch, **_: len(batch))
    assert not _torch.is_default_collation(data.default_collate)
    assert list(unstall.DataLoader(torch.arange(5), 3, num_workers=1)) == [3, 2]


def test_pinning_calls_a_batchs_own_method(monkeypatch):
    class Custom:
        def pin_memory(self):
            return "pinned"

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    assert _torch.pinner("")({"a": Custom()}) == {"a": "pinned"}


def test_the_names_for_sharing_cuda_memory():
    """What they do is tested on the CUDA build of torch, with the datasets on the GPU in ``test_gpu.py``."""
    for name in ("_share_cuda_", "_new_shared_cuda", "_release_ipc_counter_cuda"):
        assert name in vars(torch._C.StorageBase)
    sent = list(inspect.signature(reductions.rebuild_cuda_tensor).parameters)
    assert sent[sent.index("storage_device") :] == [
        *("storage_device", "storage_handle", "storage_size_bytes", "storage_offset_bytes", "requires_grad"),
        *("ref_counter_handle", "ref_counter_offset", "event_handle", "event_sync_required"),
    ]
    assert not _torch.is_on_cuda(torch.ones(1)._typed_storage())


def test_how_a_loader_makes_and_keeps_its_iterator():
    hooked = type("Hooked", (data.DataLoader,), {_torch.ITERATOR_HOOK: lambda _: iter("ab")})
    loader = hooked([0], num_workers=1, persistent_workers=True)
    assert iter(loader) is vars(loader)[_torch.KEPT_ITERATOR]
    assert {*_torch.loader_attributes(), _torch.KEPT_ITERATOR} == vars(loader).keys()
    assert _torch.samples_as_torch(hooked)
    for name in ("_index_sampler", "_auto_collation"):
        assert not _torch.samples_as_torch(type("Own", (data.DataLoader,), {name: None}))


def test_sampler_length():
    assert _torch.has_own_length(data.RandomSampler(Apply(3), num_samples=3))
    assert not _torch.has_own_length(data.RandomSampler(Apply(3)))


def test_default_device():
    with torch.device("meta"):
        assert _torch.has_default_device()
    assert not _torch.has_default_device()


def test_tensor_version():
    tensor = torch.zeros(1)
    assert _torch.tensor_version(tensor) < _torch.tensor_version(tensor.add_(1))


def test_typed_storage():
    parameter = torch.nn.Parameter(torch.arange(6.0))[2:].detach().requires_grad_()
    assert torch.equal(pickle.loads(dumps(parameter)), parameter)


def test_the_doctors_hooks_into_torchs_iterators(run):
    done = run(
        """
        import os
        from torch.utils import data
        from unstall import _torch

        class Fetcher:
            def __init__(self, inner):
                self.inner = inner
            def fetch(self, keys):
                inner = self.inner
                return os.getpid(), inner.dataset, inner.auto_collation, inner.collate_fn, inner.fetch(keys)

        def opening(iterator, loader, call):
            heard.add(("opening", type(loader)))
            call()

        def through(name):
            return lambda iterator, call: heard.add(name) or call(iterator)

        heard = set()
        _torch.wrap_torch_iterators(opening, through("stepping"), through("indexing"))
        _torch.wrap_worker_fetchers(Fetcher)
        for workers in (0, 1):
            loader = data.DataLoader([7], num_workers=workers, collate_fn=sum, persistent_workers=workers > 0)
            for _ in range(2):
                heard.clear()
                _torch.wrap_main_fetcher(batches := iter(loader), Fetcher)
                (pid,) = _torch.torch_worker_pids(batches) or [os.getpid()]
                assert next(batches) == (pid, [7], True, sum, 7)
                assert heard == {("opening", data.DataLoader), "stepping", "indexing"}
        """,
        PYTHONWARNINGS="ignore",
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_the_workers_info_can_be_swapped():
    assert _torch.swap_worker_info("info") is None
    assert data.get_worker_info() == _torch.swap_worker_info(None) == "info"


def test_a_groups_store_is_shared_by_its_ranks():
    def body(rank):
        store = _torch.store_of_group(torch.distributed.group.WORLD)
        store.set(f"from {rank}", str(rank))
        return store.get(f"from {1 - rank}"), store.timeout.total_seconds()

    assert on_ranks(2, body, timeout=33) == [(b"1", 33), (b"0", 33)]


def test_graph_nodes_are_counted_only_with_gradients():
    weight = torch.ones(1, requires_grad=True)
    before = _torch.graph_nodes_made()
    with torch.no_grad():
        weight * 2
    assert _torch.graph_nodes_made() == before
    weight * 2
    assert _torch.graph_nodes_made() > before
