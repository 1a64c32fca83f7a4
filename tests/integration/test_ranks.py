"""Two real processes, under each launcher."""

import json

import pytest

from rebuilt import launch, torchrun

RUN = ("-m", "unstall", "run")
ROWS = """
    import json, os, sys
    import torch

    class Rows(torch.utils.data.Dataset):
        def __len__(self): return 16
        def __getitem__(self, index): return torch.tensor([index, os.getpid(), torch.rand(()).item()], dtype=float)

    def note(name, rank, batches):
        with open(f"{name}-{rank}.json", "w") as file:
            json.dump(torch.cat(batches).tolist(), file)
"""


def noted(folder, name):
    return [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in (0, 1)]


def assert_sharded_on_unstall(folder, name):
    """Three epochs of eight samples on each rank."""
    first, second = noted(folder, name)
    epochs = [[index for index, _, _ in first[at : at + 8] + second[at : at + 8]] for at in (0, 8, 16)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(16))] * 3
    assert epochs[0] != epochs[1] != epochs[2]
    assert len({worker for _, worker, _ in first + second}) == 2
    assert len({draw for _, _, draw in first + second}) == 48


def assert_resumed(folder, name, whole, taken):
    for rest, everything in zip(noted(folder, name), noted(folder, whole), strict=True):
        assert [row[::2] for row in rest] == [row[::2] for row in everything[taken:]]


LIGHTNING = """
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, name, kind):
            super().__init__()
            self.weight, self.seen, self.name, self.kind = torch.nn.Parameter(torch.ones(1)), [], name, kind
        def train_dataloader(self): return self.kind(Rows(), 2, shuffle=True, num_workers=1)
        def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
        def training_step(self, batch):
            self.seen.append(batch)
            return self.weight.sum()
        def on_train_batch_end(self, *_):
            if self.global_step == 6: self.trainer.save_checkpoint("middle.ckpt")
        def on_train_end(self): note(self.name, self.global_rank, self.seen)

    def fit(name, kind, strategy, checkpoint=None):
        lightning.seed_everything(0)
        trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", devices=2, strategy=strategy, barebones=True)
        trainer.fit(Model(name, kind), ckpt_path=checkpoint)
"""


def test_ddp_under_unstall_run_with_a_resume_in_mid_epoch(tmp_path):
    main = """
    fit("plain-torch", torch.utils.data.DataLoader, "ddp")
    import unstall
    fit("whole", unstall.DataLoader, "ddp")
    fit("rest", unstall.DataLoader, "ddp", "middle.ckpt")
    """
    launch(tmp_path, ROWS + LIGHTNING + main, launcher=RUN)
    assert_sharded_on_unstall(tmp_path, "plain-torch")
    assert_sharded_on_unstall(tmp_path, "whole")
    assert_resumed(tmp_path, "rest", "whole", 12)


def test_install_reaches_the_ranks_of_ddp_spawn(tmp_path):
    main = """
    if __name__ == "__main__":
        import unstall
        unstall.install()
        fit("plain-torch", torch.utils.data.DataLoader, "ddp_spawn")
    """
    launch(tmp_path, ROWS + LIGHTNING + main)
    assert_sharded_on_unstall(tmp_path, "plain-torch")


@pytest.fixture(scope="module")
def under_torchrun(tmp_path_factory):
    main = """
    import itertools, unstall
    from unstall import DataLoader
    assert "accelerate" not in sys.modules
    import accelerate

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    torch.manual_seed(0)
    sampler = torch.utils.data.DistributedSampler(Rows())
    loader = DataLoader(Rows(), 2, sampler=sampler, num_workers=1)
    note("plain", rank, [batch for epoch in range(3) for batch in (sampler.set_epoch(epoch) or loader)])

    from torch.distributed import checkpoint

    def saved_loader():
        torch.manual_seed(0)
        loader = DataLoader(Rows(), 2, sampler=torch.utils.data.DistributedSampler(Rows()), num_workers=1)
        torch.rand(rank)  # so that the ranks' states differ
        return loader

    first, second = saved_loader(), saved_loader()
    batches = iter(first)
    next(batches)
    checkpoint.save({"loader": first}, checkpoint_id="saved")
    checkpoint.load({"loader": second}, checkpoint_id="saved")
    note("checkpoint-unbroken", rank, list(batches))
    note("checkpoint-rest", rank, list(second))

    import warnings

    for name, seed in ("alike", 0), ("unlike", rank):
        torch.manual_seed(seed)
        loader = DataLoader(Rows(), 2, shuffle=True)
        next(iter(loader))
        torch.distributed.broadcast_object_list(states := [loader.state_dict()])
        with warnings.catch_warnings(record=True) as caught:
            loader.load_state_dict(states[0])
        note(f"seeded-{name}", rank, [torch.tensor([sum("own key" in str(one.message) for one in caught)])])

    def prepared(dispatch):
        torch.manual_seed(0)
        configuration = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch, use_seedable_sampler=True)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
        return accelerator.prepare(DataLoader(Rows(), 2, shuffle=True, num_workers=1))

    def take(loader, count):
        return list(itertools.islice(itertools.chain(loader, loader, loader), count))

    for name, dispatch in ("shard", False), ("dispatch", True):
        note(name, rank, take(prepared(dispatch), 12))
        first, second = prepared(dispatch), prepared(dispatch)
        take(first, 6)
        torch.distributed.broadcast_object_list(states := [first.state_dict()])
        second.load_state_dict(states[0])
        note(f"{name}-rest", rank, take(second, 6))
    torch.distributed.destroy_process_group()
    """
    launch(folder := tmp_path_factory.mktemp("torchrun"), ROWS + main, launcher=torchrun())
    return folder


def test_torchrun(under_torchrun):
    assert_sharded_on_unstall(under_torchrun, "plain")


def test_a_distributed_checkpoint_of_two_ranks_loads(under_torchrun):
    unbroken, resumed = noted(under_torchrun, "checkpoint-unbroken"), noted(under_torchrun, "checkpoint-rest")
    assert [len(rows) for rows in resumed] == [6, 6]
    assert [[row[0] for row in rows] for rows in resumed] == [[row[0] for row in rows] for rows in unbroken]


def test_a_rank_that_loads_the_state_of_one_with_another_shuffle_warns(under_torchrun):
    assert noted(under_torchrun, "seeded-alike") == [[0], [0]]
    assert noted(under_torchrun, "seeded-unlike") == [[0], [1]]


def test_plain_accelerate_keeps_unstall_though_imported_later(under_torchrun):
    assert_sharded_on_unstall(under_torchrun, "shard")


@pytest.mark.parametrize("name", ["shard", "dispatch"])
def test_accelerate_resumes_each_rank_from_the_first_ones_state(under_torchrun, name):
    assert_resumed(under_torchrun, f"{name}-rest", name, 12)
