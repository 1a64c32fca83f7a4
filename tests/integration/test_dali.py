"""``unstall.prefetch`` on the real NVIDIA DALI, which runs on a CPU."""

import itertools
import re
import warnings

import numpy as np
import pytest

import unstall

import paths

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    dali = pytest.importorskip("nvidia.dali")
    plugin = pytest.importorskip("nvidia.dali.plugin.pytorch")

SIZE = 20


@pytest.fixture
def numbers(tmp_path):
    for number in range(SIZE):
        np.save(tmp_path / f"{number:02}.npy", np.array(number))

    def make(batch_size=2, **options):
        @dali.pipeline_def(batch_size=batch_size, num_threads=1, device_id=None)
        def pipeline():
            return dali.fn.readers.numpy(file_root=str(tmp_path), name="reader")

        return plugin.DALIGenericIterator(pipeline(), ["x"], **options)

    return make


def pull(loader, count=None):
    return [number for (batch,) in list(itertools.islice(loader, count)) for number in batch["x"].tolist()]


@pytest.mark.parametrize("auto_reset", [False, True])
def test_every_epoch_has_the_right_samples(numbers, auto_reset):
    with unstall.prefetch(numbers(reader_name="reader", auto_reset=auto_reset)) as loader:
        for count in (10, 10, 3, 0, None, 9, None):
            assert pull(loader, count) == list(range(SIZE))[: None if count is None else 2 * count]
            assert len(loader) == 10


def test_by_itself_dali_gives_a_short_epoch_after_a_break(numbers):
    source = numbers(reader_name="reader", auto_reset=True)
    pull(source, 3)
    assert pull(source) == list(range(6, SIZE))


def test_passes_of_uneven_length_are_dalis_own(numbers):
    alone, wrapped = (numbers(8, reader_name="reader", auto_reset=True) for _ in range(2))
    loader = unstall.prefetch(wrapped)
    expected = [pull(alone) for _ in range(4)]
    assert [pull(loader) for _ in range(4)] == expected
    assert len(set(map(len, expected))) > 1


def test_an_endless_pipeline_goes_on(numbers):
    loader = unstall.prefetch(numbers())
    assert pull(loader, 3) + pull(loader, 9) == [*range(SIZE), 0, 1, 2, 3]


def test_the_example_runs_every_step_and_learns(run):
    pytest.importorskip("lightning")
    done = run((paths.ROOT / "examples" / "dali.py").read_text())
    epochs = re.findall(r"(\d+) steps, accuracy (\S+)", done.stdout)
    assert [steps for steps, _ in epochs] == ["10"] * 4, done.stderr
    assert float(epochs[-1][1]) > 0.9
    assert done.returncode == 0
