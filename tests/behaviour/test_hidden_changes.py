"""Changes between epochs that are not in the dataset's own attributes. Each gives what torch's loader gives."""

import contextlib
import decimal
import importlib
import mmap
import multiprocessing
import multiprocessing.shared_memory
import sys
import textwrap
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms, tv_tensors

import unstall

from toys import Apply, decisions, starts, values

HEADER = "import enum, functools, importlib, sys, threading, types\nimport numpy as np, torch\nfrom . import settings\n"
# Each module's `load` returns the value that was last given to its `change`.
SEEN = {
    "metaclass singleton": """
        class Singleton(type):
            instances = {}
            def __call__(cls):
                return Singleton.instances.setdefault(cls, super().__call__())
        class Config(metaclass=Singleton): pass
        def load(_): return Config().value
        def change(value): Config().value = value
    """,
    "lru_cache": """
        @functools.lru_cache(maxsize=2)
        def config(): return types.SimpleNamespace()
        def load(_): return config().value
        def change(value): config().value = value
    """,
    "unbounded cache": """
        @functools.cache
        def config(name): return {}
        def load(_): return config("train")["value"]
        def change(value): config("train")["value"] = value
    """,
    "thread-local": """
        local = threading.local()
        def load(_): return local.value
        def change(value): local.value = value
    """,
    "enum": """
        class Stage(enum.Enum):
            TRAIN = 0
        def load(_): return Stage.TRAIN.size
        def change(value): Stage.TRAIN.size = value
    """,
    "submodule passed whole": """
        import project.settings
        def read(module): return module.VALUE
        def load(_): return read(project.settings)
        def change(value): settings.VALUE = value
    """,
    "function attribute": """
        def load(_): return load.value
        def change(value): load.value = value
    """,
    "attribute of a function that a library decorated": """
        @torch.no_grad()
        def load(_): return load.value
        def change(value): load.value = value
    """,
    "attribute of a cached function": """
        @functools.cache
        def config(): pass
        def load(_): return config.value
        def change(value): config.value = value
    """,
    "attribute of a DataFrame": """
        import pandas
        table = pandas.DataFrame({"a": [1]})
        def load(_): return table.factor * table["a"][0]
        def change(value): table.factor = value
    """,
    "attribute of an image": """
        from PIL import Image
        image = Image.new("L", (1, 1))
        def load(_): return image.label + image.getpixel((0, 0))
        def change(value): image.label = value
    """,
    "array beneath an Arrow table": """
        import pyarrow
        arrays = [np.zeros(3, int)]
        table = pyarrow.table({"a": arrays[0]})
        def load(_): return table["a"][0].as_py()
        def change(value): arrays[0][0] = value
    """,
    "private mapping of a file": """
        tensor = torch.from_file(__file__, shared=False, size=8, dtype=torch.uint8)
        def load(_): return tensor[0].item()
        def change(value): tensor[0] = value
    """,
    "array over a private mapping": """
        array = torch.from_file(__file__, shared=False, size=8, dtype=torch.uint8).numpy()
        def load(_): return int(array[0])
        def change(value): array[0] = value
    """,
    "compiled property that pickling leaves out": """
        import tokenizers
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        def load(_): return 2 if tokenizer.encode_special_tokens else settings.ODD
        def change(value):
            tokenizer.encode_special_tokens = value == 2
            settings.ODD = getattr(settings, "ODD", 1) if value == 2 else value
    """,
    "level of a logger": """
        import logging
        logger = logging.getLogger("project.rows.inner")
        def load(_): return logger.getEffectiveLevel()
        def change(value): logging.getLogger("project.rows").setLevel(value)
    """,
}
BY_NAME = {
    "globals": 'globals()["VAL" + "UE"]',
    "eval": 'eval("VALUE")',
    "sys.modules": "sys.modules[__name__].VALUE",
    "import_module": "importlib.import_module(__name__).VALUE",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Imports source text as a module of a package."""

    def import_source(source, folder="code"):
        package = tmp_path / folder / "project"
        package.mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "settings.py").touch()
        (package / "rows.py").write_text(HEADER + textwrap.dedent(source))
        monkeypatch.syspath_prepend(package.parent)
        return importlib.import_module("project.rows")

    yield import_source
    for name in ("project", "project.rows", "project.settings"):
        sys.modules.pop(name, None)


def follow(module, dataset=None):
    """Checks that each epoch shows the latest change, and returns the loader."""
    loader = unstall.DataLoader(dataset or Apply(2, module.load), num_workers=1)
    for value in (1, 2, 2, 3):
        module.change(value)
        assert values(loader) == values(data.DataLoader(loader.dataset, num_workers=1)) == [value] * 2
    return loader


@pytest.mark.many_cases
@pytest.mark.parametrize("name", SEEN)
def test_workers_restart_at_a_change_and_only_then(project, name):
    assert starts(follow(project(SEEN[name]))) == 3


@pytest.mark.many_cases
@pytest.mark.parametrize("name", BY_NAME)
def test_code_that_looks_things_up_by_name_gets_new_workers(project, name):
    loader = follow(project(f"def load(_): return {BY_NAME[name]}\ndef change(value): globals().update(VALUE=value)"))
    assert starts(loader) == 4
    assert "looks things up by name" in decisions(loader, "workers-started")[-1]


def test_a_project_in_site_packages_is_checked_for_changes(project):
    source = """
        def helper(): return settings.SIZES[0][0]
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index): return helper()
        def change(value): settings.SIZES = np.array([[value]])
    """
    module = project(source, "site-packages")
    assert starts(follow(module, module.Rows())) == 3


@contextlib.contextmanager
def short_tensors():
    torch.set_printoptions(precision=1)
    yield
    torch.set_printoptions(profile="default")


@contextlib.contextmanager
def coarse_products():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


MODES = {
    "a hook on all modules": lambda: torch.nn.modules.module.register_module_forward_hook(lambda _, __, out: out + 1),
    "the precision of products": coarse_products,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "decimal": lambda: decimal.localcontext(decimal.Context(prec=3)),
    "NumPy's print options": lambda: np.printoptions(precision=1),
    "torch's print options": short_tensors,
    "a patched function": lambda: mock.patch.object(transforms.functional, "hflip", lambda image: image),
    "a collator": lambda: mock.patch.dict(data._utils.collate.default_collate_fn_map, {str: lambda *_, **__: ["x"]}),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", MODES)
def test_the_modes_of_the_thread_that_iterates_reach_the_workers(name):
    def history(make):
        weight, flip = torch.full((2, 2), 0.3, requires_grad=True), transforms.RandomHorizontalFlip(1.0)

        def load(_):
            numbers = weight @ weight, np.ones(1) / 3, decimal.Decimal(1) / 3, flip(torch.eye(2)).tolist()
            return repr((numbers, torch.get_float32_matmul_precision()))

        loader = make(Apply(1, load), num_workers=1)
        seen = []
        for context in (contextlib.nullcontext, MODES[name], contextlib.nullcontext):
            with context():
                seen += loader
        return seen

    expected = history(data.DataLoader)
    assert expected[0] != expected[1]
    assert history(unstall.DataLoader) == expected


def test_allowing_truncated_images_reaches_the_workers(tmp_path, monkeypatch):
    path = tmp_path / "cut.jpg"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:-500])

    def load(_):
        with contextlib.suppress(OSError), Image.open(path) as image:
            return image.convert("RGB").width
        return 0

    loader = unstall.DataLoader(Apply(1, load), num_workers=1)
    assert values(loader) == [0]
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    assert values(loader) == [64]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which memory is shared")
@pytest.mark.parametrize("view", [lambda buffer: torch.frombuffer(buffer, dtype=torch.uint8), np.frombuffer])
@pytest.mark.parametrize("kind", ["mmap", "SharedMemory"])
def test_data_in_shared_memory_is_not_loaded_across_the_boundary(view, kind, request):
    if kind == "mmap":
        buffer = mmap.mmap(-1, 4096)
    else:
        memory = multiprocessing.shared_memory.SharedMemory(create=True, size=4096)
        request.addfinalizer(memory.unlink)
        memory.close = lambda: None  # the views outlive the test
        buffer = memory.buf
    shared = torch.as_tensor(view(buffer))
    loader = unstall.DataLoader(Apply(4, lambda _: shared[0].item()), num_workers=1)
    for value in range(1, 5):
        shared[0] = value
        assert values(loader) == [value] * 4


def test_the_pass_after_an_exception_sees_the_mended_cause(tmp_path):
    def load(index):
        dataset.handle = dataset.handle or open(file)  # noqa: SIM115
        dataset.handle.seek(0)
        return int(dataset.handle.read())

    file = tmp_path / "value"
    file.write_text("broken")
    dataset = Apply(2, load)
    dataset.handle = None
    loader = unstall.DataLoader(dataset, num_workers=1)
    with pytest.raises(ValueError, match="broken"):
        list(loader)
    file.unlink()
    file.write_text("7")
    assert values(loader) == [7, 7]
    assert decisions(loader, "workers-started")[-1] == "the last epoch raised an exception"


@pytest.mark.parametrize(
    "store",
    [
        lambda file: int(file.read_text()),
        lambda file: data.get_worker_info().seed % 1000,
        lambda file: hash(torch.rand(()).item()) % 1000,
    ],
    ids=["a file's contents", "a small number from the seed", "a small number from a draw"],
)
def test_what_worker_init_fn_stores_is_made_anew_for_each_epoch(tmp_path, store):
    def initialise(_worker):
        data.get_worker_info().dataset.value = store(file)

    def history(make):
        torch.manual_seed(0)
        dataset = Apply(1, lambda _: data.get_worker_info().dataset.value)
        loader = make(dataset, num_workers=1, worker_init_fn=initialise)
        seen = []
        for number in range(3):
            file.write_text(str(number))
            seen += values(loader)
        return seen

    file = tmp_path / "value"
    expected = history(data.DataLoader)
    assert len(set(expected)) == 3
    assert history(unstall.DataLoader) == expected


def assign(dataset, value):
    dataset.value = value


def assign_item(dataset, value):
    vars(dataset)["value"] = value


def assign_by_name(dataset, value, name="value"):
    setattr(dataset, name, value)


@pytest.mark.parametrize("store", [assign, assign_item, assign_by_name])
def test_what_worker_init_fn_stores_may_equal_what_was_there(store):
    number = multiprocessing.Value("i", 0)
    dataset = Apply(1, lambda _: data.get_worker_info().dataset.value)
    dataset.value, dataset.number = 0, number
    loader = unstall.DataLoader(dataset, num_workers=1, worker_init_fn=lambda _: store(dataset, number.value))
    seen = []
    for number.value in range(3):
        seen += values(loader)
    assert seen == [0, 1, 2]


def test_worker_init_fn_is_given_a_plain_integer():
    def initialise(worker):
        assert type(worker) is type(data.get_worker_info().id) is int

    assert values(unstall.DataLoader(Apply(2), num_workers=2, worker_init_fn=initialise)) == [0, 1]


def test_a_setting_that_only_a_librarys_inner_code_reads():
    dataset = Apply(1, lambda _: isinstance(tv_tensors.Image(torch.zeros(1, 1, 1)) + 1, tv_tensors.Image))
    loader = unstall.DataLoader(dataset, num_workers=1)
    assert values(loader) == [False]
    with tv_tensors.set_return_type("TVTensor"):
        assert values(loader) == [True]
