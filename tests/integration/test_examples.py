"""The programs in examples/ do what they say. DALI's is run by test_dali.py."""

import pathlib
import re

import pytest

import paths
from rebuilt import python

EXAMPLES = paths.ROOT / "examples"


@pytest.fixture
def example(tmp_path):
    def run_example(name, *arguments):
        done = python(EXAMPLES / name, *arguments, folder=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run_example


def test_the_plain_loop_resumes_to_the_same_weights(example):
    assert example("plain_loop.py").endswith("same weights: True\n")


def test_lightning_takes_every_step_on_both_ranks(example):
    ranks = re.findall(r"rank (\d): 40 steps, 1 worker, loss (\S+)", example("lightning_ddp.py"))
    assert sorted((rank, float(loss) < 0.5) for rank, loss in ranks) == [("0", True), ("1", True)]


def test_the_trainer_has_the_same_loss_with_fewer_workers(example):
    torchs, ours = re.findall(r"32 steps, loss (\S+), workers started: (\d)", example("transformers_trainer.py"))
    assert (torchs[1], ours) == ("4", (torchs[0], "1"))


def test_albumentations_trains_and_repeats_no_augmentation(example):
    torchs, ours = re.findall(
        r"accuracy (\S+), (\d+) different augmentations in 3072", example("albumentations_jpegs.py")
    )
    assert float(ours[0]) > 0.9
    assert int(ours[1]) == 3072 > int(torchs[1])


@pytest.mark.skipif(
    not pathlib.Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist"
)
def test_fashion_mnist_has_torchs_steps_and_accuracy(example, tmp_path):
    table = example("fashion_mnist.py", "--data", tmp_path, "--images", 4096)
    torchs, shared, exact = re.findall(r"64 of 64 +(\S+) +(yes|no)", table)
    assert exact == torchs
    assert float(torchs[0]) > 0.7
    assert float(shared[0]) == pytest.approx(float(torchs[0]), abs=0.02)


def test_the_language_model_is_stopped_by_sigterm_and_resumes_to_the_same_weights(example):
    output = example("language_model.py")
    (steps, loss), (stopped_at, _), resumed = re.findall(r"step (\d+), loss (\S+)", output)
    assert 25 <= int(stopped_at) < int(steps) == 120
    assert resumed == (steps, loss)
    assert float(loss) < 3.2
    assert output.endswith("same weights: True\n")
