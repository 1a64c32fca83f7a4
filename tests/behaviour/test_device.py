"""``device=``: which batches arrive, and in what form. Most tests run for a plain copy and for a simulated GPU."""

import collections
import copy
import dataclasses
import enum
import types
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import rnn

import unstall
from unstall import _torch
from unstall._transport.device.nested import map_contents, tensors_in
from unstall._transport.device.transfer import Transfers

import gpu_simulator
from toys import Apply, plain

Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    unset: int = dataclasses.field(init=False)


@dataclasses.dataclass
class Derived:
    raw: dataclasses.InitVar[torch.Tensor]
    x: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self, raw):
        self.x = raw


class KeysAsAttributes(dict):
    __getattr__ = dict.__getitem__


class OwnDict(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


class ReadOnlyDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


class Record(collections.abc.Mapping):
    def __init__(self, x):
        self._fields = {"x": x}

    def __getitem__(self, key):
        return self._fields[key]

    def __iter__(self):
        return iter(self._fields)

    def __len__(self):
        return len(self._fields)


class Tagged(list):
    def __init__(self, x, *, tag):
        super().__init__([x])
        self.tag = tag


class Point(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


class InPlace:
    """Its `to` returns nothing, edits a list that it holds, and keeps the lengths on the host."""

    def __init__(self, x, lengths=1):
        self.parts, self.lengths, self.device = [x], torch.zeros(lengths), None

    def to(self, device):
        self.parts[0], self.device = self.parts[0].to(device), device


class Store:
    def __init__(self, graph, fields):
        self.graph, self.fields = weakref.ref(graph), fields


class Graph:
    """As torch_geometric's: the fields are in a store that refers back to the graph, and `to` works in place."""

    def __init__(self, **fields):
        self.store = Store(self, fields)

    def __copy__(self):
        return Graph(**self.store.fields)

    def to(self, device, non_blocking=False):
        fields = self.store.graph().store.fields
        fields.update({name: value.to(device=device, non_blocking=non_blocking) for name, value in fields.items()})
        return self


def first(batch):
    return next(iter(batch))


def attribute(batch):
    return batch.x


def item(batch):
    return batch["x"]


CONTAINERS = {
    "tuple": (lambda x: (x, 1), first),
    "namedtuple": (lambda x: Pair(x, "a"), attribute),
    "tuple subclass": (lambda x: Point(x, 2), first),
    "torch's tuple": (lambda x: torch.return_types.max((x, x)), lambda batch: batch.values),
    "list subclass": (lambda x: Tagged(x, tag="a"), lambda batch: batch.tag and batch[0]),
    "deque": (lambda x: collections.deque([x], 3), lambda batch: batch[batch.maxlen - 3]),
    "set": (lambda x: {x}, first),
    "frozenset": (lambda x: frozenset([x]), first),
    "UserList": (lambda x: collections.UserList([x]), first),
    "OrderedDict": (lambda x: collections.OrderedDict(x=x), item),
    "defaultdict": (lambda x: collections.defaultdict(list, x=x), lambda batch: batch["new"] or batch["x"]),
    "UserDict": (lambda x: collections.UserDict(x=x), item),
    "ChainMap": (lambda x: collections.ChainMap({}, {"x": x}), item),
    "mapping proxy": (lambda x: types.MappingProxyType({"x": x}), item),
    "keys as attributes": (lambda x: KeysAsAttributes(x=x), attribute),
    "its own __dict__": (OwnDict, attribute),
    "read-only dict": (lambda x: ReadOnlyDict(x=x), item),
    "Mapping": (Record, item),
    "namespace": (lambda x: types.SimpleNamespace(x=x), attribute),
    "frozen dataclass": (Frozen, attribute),
    "dataclass": (Derived, attribute),
    "in-place to": (InPlace, lambda batch: batch.parts[0]),
    "graph": (lambda x: Graph(x=x), lambda batch: batch.store.graph().store.fields["x"]),
}


@pytest.fixture
def gpu(monkeypatch):
    return gpu_simulator.Gpu().install(monkeypatch)


@pytest.fixture(params=["meta", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


def moved(batch, device):
    """The second time, by when the transfer knows what an object's own `to` does."""
    transfer = Transfers().get(device, False, "")
    transfer.move(batch)
    return transfer.start(batch)()


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_arrives_as_its_own_type_and_the_original_stays(device, name):
    wrap, unwrap = CONTAINERS[name]
    original = wrap(x := torch.arange(4.0))
    arrived = moved({"in": [original]}, device)["in"][0]
    assert type(arrived) is type(original)
    assert unwrap(arrived).device.type == device
    assert unwrap(original) is x


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_goes_by_the_side_stream(gpu, name):
    wrap, unwrap = CONTAINERS[name]
    transfer = Transfers().get("cuda", False, "")
    transfer.move(wrap(torch.zeros(3)))
    gpu.blocking_copies = 0
    assert gpu.value(unwrap(transfer.move(wrap(torch.arange(3))))) == [0, 1, 2]
    assert gpu.blocking_copies == 0


@pytest.mark.parametrize("name", CONTAINERS)
def test_prefetch_copies_what_a_container_holds(name):
    wrap, unwrap = CONTAINERS[name]
    x = torch.zeros(1)
    assert [unwrap(batch).item() for batch in list(unstall.prefetch(wrap(x.add_(1)) for _ in range(3)))] == [1, 2, 3]


def test_all_else_is_left_as_it_is(device):
    class Holder:
        def __init__(self):
            self.x = torch.ones(1)

    others = ["a", b"b", 1.5, None, np.ones(2), range(3), torch.Size([2]), Holder(), InPlace, enum.Enum("E", "a").a]
    assert all(new is old for new, old in zip(moved(others, device), others, strict=True))


def test_shared_tensors_and_cycles_keep_their_shape(device):
    batch = {"a": (x := torch.ones(2)), "b": [x]}
    batch["self"] = batch
    arrived = moved(batch, device)
    assert arrived["a"] is arrived["b"][0]
    assert arrived["self"] is arrived


def test_an_objects_own_to_decides_what_moves(device):
    packed = rnn.pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False)
    packed, custom = moved([packed, InPlace(torch.ones(9))], device)
    assert [tensor.device.type for tensor in packed] == [device, "cpu", device, device]
    assert (custom.lengths.device.type, custom.device.type) == ("cpu", device)


def test_what_an_object_keeps_on_the_host_is_not_uploaded_in_vain(gpu):
    moved(InPlace(torch.ones(2), lengths=1000), "cuda")
    assert gpu.side_copies == 0


def test_a_to_that_edits_its_tensors_gets_what_it_would_get_alone(gpu):
    class Edits:
        def __init__(self):
            self.x, self.y = torch.ones(4), torch.ones(1)

        def to(self, device):
            self.first, self.second = self.x.to(device), self.x.to(device)
            self.y[:1] *= 2
            self.y = self.y.to(device)

    transfer = Transfers().get("cuda", False, "")
    for _ in range(2):
        arrived = transfer.move(Edits())
        assert gpu.value(arrived.y) == [2]
        assert arrived.first is not arrived.second
    assert gpu.side_copies == 2


def test_hugging_faces_batches_arrive(device):
    transformers = pytest.importorskip("transformers")
    for kind in (transformers.BatchEncoding, transformers.BatchFeature):
        original = kind({"ids": torch.ones(2, 3), "names": ["a", "b"]})
        arrived = moved(original, device)
        assert (type(arrived), arrived["ids"].device.type, arrived["names"]) == (kind, device, ["a", "b"])
        assert original["ids"].is_cpu


def test_torchvisions_boxes_keep_their_type_and_format(device):
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    boxes = tv_tensors.BoundingBoxes(torch.ones(2, 4), format="XYWH", canvas_size=(8, 9))
    arrived = moved(boxes, device)
    assert (type(arrived), arrived.device.type) == (type(boxes), device)
    assert (arrived.format, arrived.canvas_size) == (boxes.format, (8, 9))


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        torch.arange(24).view(4, 6)[1:, ::2],
        torch.arange(3).expand(2, 3),
        torch.tensor(2.5, dtype=torch.bfloat16),
        torch.tensor([True, False, True]),
        torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
        torch.empty(0, 3),
        torch.ones(2, requires_grad=True),
    ],
    ids=["channels last", "slice", "expanded", "scalar", "bool", "conjugate", "empty", "requires grad"],
)
def test_a_tensor_arrives_with_the_values_and_strides_that_to_gives(gpu, tensor):
    arrived = moved([torch.ones(3, dtype=torch.uint8), tensor], "cuda")[1]
    assert (gpu.value(arrived), arrived.dtype) == (tensor.tolist(), tensor.dtype)
    assert arrived.stride() == tensor.clone().stride()


TREES = st.recursive(
    st.integers(0, 9).map(torch.arange) | st.integers() | st.text(max_size=2) | st.none(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(max_size=2), inner),
)


@given(TREES)
def test_a_copy_equals_its_original_and_shares_no_tensor(tree):
    before = copy.deepcopy(tree)
    clone = map_contents(tree, torch.clone)
    assert plain(clone) == plain(before)
    assert not set(map(id, tensors_in(clone))) & set(map(id, tensors_in(tree)))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "mode": "torch"}], ids=str)
def test_a_loaders_batches_arrive_and_the_dataset_stays_as_it_is(options):
    samples = [{"x": InPlace(torch.ones(2)), "y": Derived(torch.ones(1))} for _ in range(5)]
    batches = list(unstall.DataLoader(samples, None, device="meta", **options))
    assert [(batch["x"].parts[0].is_meta, batch["y"].x.is_meta) for batch in batches] == [(True, True)] * 5
    assert all(tensor.is_cpu for tensor in tensors_in(samples))


def test_the_device_can_be_changed_between_epochs():
    loader = unstall.DataLoader(torch.ones(4, 2), 2, device=torch.device("meta"))
    for device in ("meta", "cpu"):
        loader.device = device
        assert [batch.device.type for batch in loader] == [device] * 2
    loader.device = "cuda:99"
    with pytest.raises(RuntimeError, match="not available"):
        iter(loader)


def test_an_error_in_to_comes_at_its_batchs_turn(device):
    batches = iter(
        unstall.DataLoader(Apply(3, lambda i: Graph(x=None if i == 1 else torch.ones(1))), None, device=device)
    )
    next(batches)
    with pytest.raises(AttributeError, match="'to'"):
        next(batches)
    assert len(list(batches)) == 1


def test_batches_for_the_cpu_are_still_pinned(monkeypatch):
    monkeypatch.setattr(_torch, "pinner", lambda _device: lambda batch: ("pinned", batch.tolist()))
    assert list(unstall.DataLoader([1], device="cpu", pin_memory=True)) == [("pinned", [1])]


@pytest.mark.parametrize("make", [unstall.DataLoader, unstall.prefetch])
@pytest.mark.parametrize(
    ("device", "error", "text"),
    [
        ("cuda:99", RuntimeError, "'cuda:99' is not available: of CUDA devices"),
        ("xpu:99", RuntimeError, "not available"),
        ("mps:99", RuntimeError, "not available"),
        ("xla", RuntimeError, "not available"),
        (99, RuntimeError, "not available"),
        ("gpu", ValueError, "device='gpu' names no device"),
        (-1, ValueError, "names no device"),
        (True, TypeError, "device should be"),
        (["cpu"], TypeError, "device should be"),
    ],
)
def test_a_missing_device_is_refused_at_once(make, device, error, text):
    with pytest.raises(error, match=text):
        make([1], device=device)
