"""Streams and uneven ranks under torchrun, Lightning and Accelerate."""

import json

import pytest

from rebuilt import launch, torchrun

COMMON = """
    import itertools, json, os, random, sys, warnings
    import torch, unstall
    from torch import distributed

    class Stream(torch.utils.data.IterableDataset):
        '''Rank 0 has nine rows and the others six, each with a draw.'''
        def __init__(self, rank): self.rank = rank
        def __iter__(self): return (100 * self.rank + row + random.random() / 2 for row in range(6 if self.rank else 9))

    results = {}

    def note(name, batches):
        results[name] = [row for batch in batches for row in batch.tolist()]
        with open(f"{sys.argv[1]}-{distributed.get_rank()}.json", "w") as file:
            json.dump(results, file)
"""


def noted(folder, run, ranks=2):
    by_rank = [json.loads((folder / f"{run}-{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [results[name] for results in by_rank] for name in by_rank[0]}


def rows(by_rank):
    return [list(map(int, of_rank)) for of_rank in by_rank]


LIGHTNING = """
    import lightning
    warnings.filterwarnings("error", ".*(IterableDataset (restarts|gave)|same shuffle|checkpoint may lack)")

    class Model(lightning.LightningModule):
        def __init__(self, name, make, save_at):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
            self.name, self.make, self.save_at = name, make, save_at
        def train_dataloader(self): return self.make(self.global_rank)
        def val_dataloader(self): return unstall.DataLoader(range(7), 2, uneven="allow")
        def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
        def training_step(self, batch):
            self.seen.append(batch)
            return self.weight.sum()
        def on_validation_start(self): self.validated = []
        def validation_step(self, batch): self.validated.append(batch)
        def on_validation_end(self): note("validation", self.validated)
        def on_train_batch_end(self, *_):
            if self.global_step in self.save_at: self.trainer.save_checkpoint(f"{self.name}-{self.global_step}.ckpt")
        def on_train_end(self): note(self.name, self.seen)

    def fit(name, make, checkpoint=None, save_at=(), epochs=2, **more):
        lightning.seed_everything(0)
        options = {"accelerator": "cpu", "devices": int(os.environ["WORLD_SIZE"]), "strategy": "ddp"}
        trainer = lightning.Trainer(max_epochs=epochs, barebones=True, **options, **more)
        trainer.fit(Model(name, make, save_at), ckpt_path=checkpoint)

    def by_index(_): return unstall.DataLoader(range(36), 2, shuffle=True, num_workers=1)

    def dropping(_): return unstall.DataLoader(range(100), 12, shuffle=True, drop_last=True)

    if sys.argv[1] == "two":
        for uneven in "stop", "repeat":
            def make(rank):
                return unstall.DataLoader(Stream(rank), num_workers=1, uneven=uneven, generator=torch.Generator())
            fit(uneven, make, save_at=(4, 7))
            for step in 4, 7:
                fit(f"{uneven} from {step}", make, f"{uneven}-{step}.ckpt")
        fit("by index", by_index, save_at=(3, 9), epochs=1)
        fit("dropping", dropping, save_at=(3,), epochs=1)
    elif sys.argv[1] == "one":
        fit("after the last batch", by_index, "by index-9.ckpt")
    else:
        fit("nothing left", dropping, "dropping-3.ckpt")
        fit("limited", by_index, "by index-3.ckpt", epochs=1, limit_train_batches=5)
        fit("by index", by_index, "by index-3.ckpt")
"""


@pytest.fixture(scope="module")
def under_lightning(tmp_path_factory):
    launch(folder := tmp_path_factory.mktemp("lightning"), COMMON + LIGHTNING, "two", launcher=torchrun())
    return folder


@pytest.mark.timeout(400)
def test_lightning_ends_ranks_together_resumes_each_and_goes_on_with_more(under_lightning):
    results = noted(under_lightning, "two")
    for uneven, steps in ("stop", 6), ("repeat", 9):
        assert rows(results[uneven]) == [list(range(steps)) * 2, [100 + row % 6 for row in range(steps)] * 2]
        for step in 4, 7:
            assert results[f"{uneven} from {step}"] == [of_rank[step:] for of_rank in results[uneven]]
    assert results["validation"] == [[0, 2, 4, 6], [1, 3, 5]]

    launch(under_lightning, COMMON + LIGHTNING, "three", launcher=torchrun(3))
    later = noted(under_lightning, "three", 3)
    assert [len(later[name][0]) for name in ("nothing left", "limited")] == [2 * 12, 2 * 2]
    before, after = results["by index"], later["by index"]
    first_epoch = [of_rank[:6] for of_rank in before] + [of_rank[:8] for of_rank in after]
    for epoch in first_epoch, [of_rank[8:] for of_rank in after]:
        assert sorted(row for of_rank in epoch for row in of_rank) == list(range(36))


def test_lightning_begins_a_whole_epoch_on_fewer_ranks_after_the_last_batch(under_lightning):
    launch(under_lightning, COMMON + LIGHTNING, "one", launcher=torchrun(1))
    (found,) = noted(under_lightning, "one", 1)["after the last batch"]
    assert sorted(found) == list(range(36))


def test_the_rank_that_holds_the_store_may_end_first(tmp_path):
    program = """
        import socket, time, torch, unstall
        from torch import distributed

        def main(rank, port):
            distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
            for _ in unstall.DataLoader(unstall.shard(range(5)), uneven="repeat"):
                distributed.barrier()
                time.sleep(rank)
            distributed.destroy_process_group()

        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        torch.multiprocessing.start_processes(main, (port,), 2, start_method="fork")
        print("ended")
    """
    assert launch(tmp_path, program) == "ended\n"


PLAIN = """
    import accelerate
    from torch.distributed import checkpoint

    distributed.init_process_group("gloo")
    rank = distributed.get_rank()

    def build(): return unstall.DataLoader(Stream(rank), num_workers=1, uneven="repeat")

    for taken in 2, 7:
        first, second = build(), build()
        batches = iter(first)
        list(itertools.islice(batches, taken))
        checkpoint.save({"data": {"loader": first.state_dict()}, "loader": first}, checkpoint_id=f"saved-{taken}")
        checkpoint.load({"loader": second}, checkpoint_id=f"saved-{taken}")
        note(f"unbroken {taken}", batches)
        note(f"resumed {taken}", second)

    state = {key: value for key, value in build().state_dict().items() if not key.startswith("rank")}
    checkpoint.save({"data": {"loader": state}}, checkpoint_id="without ranks")
    template = {"data": {"loader": build().state_dict()}}
    checkpoint.load(template, checkpoint_id="without ranks")
    (loader := build()).load_state_dict(template["data"]["loader"])
    note("without ranks", loader)

    def prepared(loader, **options):
        configuration = accelerate.DataLoaderConfiguration(**options)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
        return accelerator, accelerator.prepare(loader)

    for dispatch in True, False:
        for kind in unstall.DataLoader, torch.utils.data.DataLoader:
            options = {"uneven": "stop"} if kind is unstall.DataLoader else {}
            loader = kind(unstall.shard(range(16)), 2, num_workers=2, **options)
            note(f"shard {dispatch} {kind.__module__}", prepared(loader, dispatch_batches=dispatch)[1])
    note("allow", prepared(unstall.DataLoader(range(7), 2, uneven="allow"))[1])

    class Shuffled(torch.utils.data.IterableDataset):
        def __iter__(self): return iter(random.sample(range(16), 16))

    random.seed(rank)
    note("shard shuffled", prepared(unstall.DataLoader(unstall.shard(Shuffled()), 2), dispatch_batches=False)[1])

    for name, dataset, dispatch in [("own", Stream(rank), False), ("dealt", Stream(1), True), ("rows", range(8), True)]:
        def with_state():
            loader = unstall.DataLoader(dataset, num_workers=1, uneven="stop")
            return prepared(loader, dispatch_batches=dispatch, use_stateful_dataloader=True)

        accelerator, loader = with_state()
        batches = iter(loader)
        next(batches)
        accelerator.save_state(name)
        distributed.barrier()
        note(f"{name} unbroken", batches)
        accelerator, loader = with_state()
        accelerator.load_state(name)
        note(f"{name} resumed", loader)
    distributed.barrier()
    distributed.destroy_process_group()
"""


def test_distributed_checkpoints_and_accelerate(tmp_path):
    launch(tmp_path, COMMON + PLAIN, "plain", launcher=torchrun())
    results = noted(tmp_path, "plain")
    for taken in 2, 7:
        assert results[f"resumed {taken}"] == results[f"unbroken {taken}"]
        assert [len(of_rank) for of_rank in results[f"resumed {taken}"]] == [9 - taken] * 2
    assert rows(results["without ranks"])[0] == list(range(9))

    shards = [first + second for name, (first, second) in results.items() if name.startswith("shard")]
    assert list(map(sorted, shards)) == [list(range(16))] * 5
    assert results["allow"] == [[0, 1, 4, 5], [2, 3, 6]]
    assert rows(results["own unbroken"]) == [[2, 4], [103, 105]]
    for name in "own", "dealt", "rows":
        assert results[f"{name} resumed"] == results[f"{name} unbroken"]
