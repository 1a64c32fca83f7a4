"""What only a cluster can do to a loader. It has a head with no CPUs, and two nodes with two each."""

import collections
import gc
import importlib
import json
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import types
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import unstall
from unstall._inspect import module_globals
from unstall._pool.ray import actor_manager, pool

import paths
from toys import Apply, Diary, decisions, draws, epoch, slowly, values, wait_until

pytestmark = [pytest.mark.usefixtures("nodes"), pytest.mark.timeout(600)]


def remote(*args, **options):
    return unstall.DataLoader(*args, **{"num_workers": 1, **options}, backend="ray")


def node_id():
    return ray.get_runtime_context().get_node_id()


@pytest.fixture(autouse=True)
def all_actors_end():
    yield
    gc.collect()
    wait_until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 60)


def test_actors_spread_and_each_node_holds_the_dataset_once():
    rows = np.arange(1_000_000)

    def load(index):
        time.sleep(0.01)
        with open("/proc/self/maps") as maps:
            (file,) = {line.split()[4] for line in maps if "unstall-dataset" in line}
        return int(rows[index]), node_id(), os.getpid(), file

    with remote(Apply(60, load), None, num_workers=3) as loader:
        list(loader)
        samples = [sample for _ in range(2) for sample in loader]
    indices, on_nodes, pids, _ = zip(*samples, strict=True)
    assert indices == (*range(60), *range(60))
    assert (len(set(pids)), len(set(on_nodes) - {node_id()})) == (3, 2)
    files = {(node, file) for _, node, _, file in samples}
    assert len(files) <= 2
    wait_until(lambda: not any(map(psutil.pid_exists, set(pids))))


def test_options_place_the_actors_and_the_dataset_may_use_ray():
    node = next(node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU"))
    table = ray.put(np.arange(4) * 10)

    def load(index):
        resources = ray.get_runtime_context().get_assigned_resources()
        return int(ray.get(table)[index]), node_id(), resources["CPU"], os.environ["SPLIT"]

    options = {
        "num_cpus": 0.5,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False),
        "runtime_env": {"env_vars": {"SPLIT": "train"}},
    }
    assert list(remote(Apply(2, load), None, ray_options=options)) == [
        [0, node, 0.5, "train"],
        [10, node, 0.5, "train"],
    ]


def expected(dataset, *args):
    torch.manual_seed(0)
    batches = epoch(unstall.DataLoader(dataset, *args, num_workers=1))
    torch.manual_seed(0)
    return batches


def test_ray_restarts_a_killed_actor_and_one_that_is_gone_for_good_is_replaced(tmp_path):
    def load(index):
        Path(tmp_path, "draft").write_text(f"{os.getpid()} {ray.get_runtime_context().get_actor_id()}")
        os.replace(tmp_path / "draft", tmp_path / "worker")
        return draws(index)

    wanted, seen, workers = expected(Apply(400, draws), 4, True), [], []
    loader = remote(Apply(400, load), 4, True, prefetch_factor=4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number, batch in enumerate(loader):
            seen += epoch([batch])
            if number in (10, 40, 99):
                workers.append((tmp_path / "worker").read_text().split())
            if number == 10:
                os.kill(int(workers[0][0]), signal.SIGKILL)
            if number == 40:
                ray.kill(loader._iterators().state.worker_manager._dispatcher.supervisor._pool._workers[0].actor)
    assert seen == wanted
    assert sum("has been replaced" in str(warning.message) for warning in caught) == 2
    pids, actors = zip(*workers, strict=True)
    assert len(set(pids)) == 3
    assert actors[0] == actors[1] != actors[2]


@pytest.mark.filterwarnings("ignore:DataLoader worker", "ignore:Ray has no room")
def test_the_others_go_on_when_a_node_is_lost_and_nothing_can_replace_it(nodes, monkeypatch):
    monkeypatch.setattr(pool, "UNNEEDED_WORKER_WAIT_SECONDS", 1.0)
    doomed, lasting = (nodes.add(0, resources={"decoder": 1}) for _ in range(2))

    def load(index):
        return draws(index), torch.full((20_000,), index)  # large enough for the object store

    dataset, options = Apply(120, slowly(load, 0.005)), {"num_cpus": 0, "resources": {"decoder": 1}}
    local = unstall.DataLoader(dataset, 4, True, num_workers=1, generator=torch.Generator().manual_seed(0))
    with remote(
        dataset, 4, True, num_workers=2, ray_options=options, generator=torch.Generator().manual_seed(0)
    ) as loader:
        for epoch_number in range(3):
            for number, (ours, theirs) in enumerate(zip(loader, local, strict=True)):
                assert all(map(torch.equal, ours, theirs))
                if (epoch_number, number) == (1, 5):
                    nodes.kill(doomed)
        assert len(decisions(loader, "worker-replaced")) == 1
        nodes.kill(lasting)
        monkeypatch.setattr(pool, "START_TIMEOUT_SECONDS", 2.0)
        with pytest.raises(RuntimeError, match=r"no room for 2 of the DataLoader's 2 workers.*needs 1 decoder"):
            [list(loader) for _ in range(100)]  # some epochs may have been loaded ahead


@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_lost_nodes_are_not_blamed_on_the_sample_that_was_loading(nodes, tmp_path):
    """Three deaths at one sample would make it a bad one, if its nodes had lived."""
    diary, options = Diary(tmp_path / "visits"), {"num_cpus": 0, "resources": {"fragile": 1}}

    def load(index):
        if index == 2 and len(diary.read()) < 3:
            time.sleep(600 + diary.write(0))
        return index

    def lose_nodes(node):
        for visits in (1, 2, 3):
            wait_until(lambda visits=visits: len(diary.read()) == visits, 150)
            node, lost = nodes.add(0, resources={"fragile": 1}), node
            nodes.kill(lost)
        return node

    first = nodes.add(0, resources={"fragile": 1})
    with remote(Apply(4, load), 2, on_error="skip", ray_options=options, timeout=150) as loader:
        seen = []
        thread = threading.Thread(target=lambda: seen.extend(values(loader)))
        thread.start()
        last = lose_nodes(first)
        thread.join()
        assert (seen, loader.bad_samples) == ([0, 1, 2, 3], [])
    nodes.kill(last)


def test_auto_grows_into_the_free_resources_and_no_further():
    loader = remote(
        Apply(100_000, slowly(lambda _: os.getpid(), 0.02)), 4, num_workers="auto", ray_options={"num_cpus": 1}
    )
    with loader:
        seen = collections.Counter()
        for batch in loader:
            seen.update(batch.tolist())
            if len(seen) == 4 and min(seen.values()) > 60:
                break
        assert loader.num_workers == 4


def test_too_small_a_cluster_is_an_error_at_once():
    with pytest.raises(RuntimeError, match=r"can hold 4 of the DataLoader's 5 workers.*1 CPU.*4 CPU"):
        iter(remote(torch.arange(8), num_workers=5))
    with pytest.raises(RuntimeError, match=r"can hold 0 of.*3 CPU"):
        iter(remote(Apply(8), ray_options={"num_cpus": 3}))
    with pytest.raises(RuntimeError, match=r"(?s)timed out.*has not placed it yet.*1 GPU"):
        next(iter(remote(Apply(8), ray_options={"num_gpus": 1}, timeout=0.5)))


def test_a_cluster_that_others_have_filled_is_an_error_after_a_while(monkeypatch):
    monkeypatch.setattr(pool, "START_TIMEOUT_SECONDS", 1.0)
    group = ray.util.placement_group([{"CPU": 2}] * 2)
    try:
        assert group.wait(60)
        with pytest.raises(RuntimeError, match=r"no room for 1 of.*4 CPU, 0 are free.*timeout="):
            list(remote(Apply(8)))
    finally:
        ray.util.remove_placement_group(group)


@pytest.mark.parametrize(
    ("options", "message"), [({"max_restarts": 0}, "cannot set max_restarts"), ({"cpus": 1}, "does not accept.*cpus")]
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        iter(remote(Apply(8), ray_options=options))


@pytest.mark.parametrize(
    "held", [threading.Lock, lambda: multiprocessing.Value("i"), lambda: multiprocessing.RawArray("i", 2)]
)
def test_what_cannot_leave_the_machine_is_named(held):
    dataset = Apply(2)
    dataset.state = {"count": held()}
    with pytest.raises(TypeError, match=r"dataset\.state\['count'\].*cannot be sent to another machine"):
        iter(remote(dataset))


def test_a_module_that_the_node_lacks_is_named_and_can_be_sent_whole(monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", module := types.ModuleType("only_here"))
    exec("def load(index): return index", vars(module))
    with pytest.raises(ModuleNotFoundError, match=r"(?s)only_here.*runs on Ray node.*working_dir"):
        list(remote(Apply(2, module.load)))
    ray.cloudpickle.register_pickle_by_value(module)
    try:
        assert values(remote(Apply(2, module.load))) == [0, 1]
    finally:
        ray.cloudpickle.unregister_pickle_by_value(module)


def test_a_node_with_another_release_is_refused(monkeypatch):
    if not actor_manager.VERSION:
        pytest.skip("unstall is not installed, and so has no version")
    monkeypatch.setattr(actor_manager, "VERSION", "0.0.1")
    with pytest.raises(ImportError, match=r"cannot start on Ray node.*the main process has 0\.0\.1"):
        list(remote(Apply(2)))


def test_paths_that_a_module_makes_from_its_own_file_stay_the_nodes(monkeypatch):
    module = types.ModuleType("config")
    vars(module).update(__file__="/node/config.py", ROOT="/node/data", SCRATCH="/scratch")
    monkeypatch.setitem(sys.modules, "config", module)
    entries = [module_globals.SentGlobal("config", "/main/config.py", (), name, 0) for name in ("ROOT", "SCRATCH")]
    main_values = {"config.ROOT": "/main/data", "config.SCRATCH": "/fast"}
    module_globals.restore(module_globals.GlobalsManifest(entries, []), main_values, hash)
    assert (module.ROOT, module.SCRATCH) == ("/node/data", "/fast")


CONFIG = """
import os
from math import floor as rounding

def grey(index):
    return index

def colour(index):
    return 10 * index

decode = grey

class Rows:
    scale = staticmethod(grey)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return rounding(0.5) + decode(index) + self.scale(index)

def split(_):
    return os.environ.get("SPLIT", "train")
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    """A module of the user's, which actors import afresh."""
    (tmp_path / "own_config.py").write_text(CONFIG)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("own_config")
    del sys.modules["own_config"]


def test_a_function_that_the_program_has_put_in_anothers_place_is_used(config):
    config.decode, config.rounding, config.Rows.scale = config.colour, math.ceil, staticmethod(config.colour)
    assert values(remote(config.Rows())) == [1, 21]


def test_a_node_with_other_code_is_warned_of(config):
    Path(config.__file__).write_text(CONFIG.replace("return index", "return -index"))
    with pytest.warns(UserWarning, match=r"A Ray worker has other code for own_config\.grey"):
        list(remote(config.Rows()))


def test_a_variable_that_the_dataset_reads_and_the_node_lacks_is_warned_of(config, monkeypatch):
    monkeypatch.setenv("SPLIT", "test")
    assert list(remote(Apply(1, config.split), None)) == ["test"]
    started_with = dict(os.environ)
    monkeypatch.setattr(psutil.Process, "environ", lambda _: started_with)
    with pytest.warns(UserWarning, match=r"another value of \$SPLIT.*runtime_env"):
        list(remote(Apply(1, config.split), None))


def test_a_file_that_only_the_node_lacks_is_never_skipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, names in ((".", "023"), ("node", "02")):
        Path(folder).mkdir(exist_ok=True)
        for name in names:
            Path(folder, name).write_text(name)
    dataset = Apply(4, lambda index: int(Path(str(index)).read_text()))
    with remote(dataset, 2, on_error="skip", max_errors=9, worker_init_fn=lambda _: os.chdir("node")) as loader:
        batches = iter(loader)
        with pytest.warns(UserWarning, match="index 1"):
            assert next(batches).tolist() == [0]
        with pytest.raises(FileNotFoundError, match=r"Ray node .* cannot read '3', though the main process can"):
            next(batches)


RANKS = """
import json, os, sys
import torch, torch.distributed as dist
import unstall

class Noisy:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        with open("/proc/self/cmdline") as title:
            return index, torch.rand(3), str(os.getpid()) if title.read().startswith("ray::") else ""

def train(backend):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    optimizer, sampler = torch.optim.SGD(model.parameters(), 0.01), torch.utils.data.DistributedSampler(Noisy())
    seen, actors = [], set()
    with unstall.DataLoader(Noisy(), 4, sampler=sampler, num_workers=1, backend=backend) as loader:
        for number in range(2):
            sampler.set_epoch(number)
            for indices, rows, names in loader:
                model(rows).square().mean().backward()
                optimizer.step()
                seen += indices.tolist()
                actors.update(names)
    return {"seen": seen, "weights": model.module.weight.tolist(), "actors": sorted(actors)}

def rank(number):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=number, world_size=2)
    local = train("local")
    assert "ray" not in sys.modules
    with open(f"{number}.json", "w") as file:
        json.dump([local, train("ray")], file)
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
"""


def test_two_ddp_ranks_join_by_address_and_train_as_with_local_workers(nodes, run, tmp_path):
    done = run(RANKS, RAY_ADDRESS=nodes.address, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for local, ours in ranks:
        assert (ours["seen"], ours["weights"]) == (local["seen"], local["weights"])
    assert sorted(index for _, ours in ranks for index in ours["seen"][:12]) == list(range(24))
    assert len({actor for _, ours in ranks for actor in ours["actors"]} - {""}) == 2


def test_the_ray_train_example_keeps_unstall(nodes, run, tmp_path):
    source = (paths.ROOT / "examples/ray_train.py").read_text()
    arguments = "--loaders", 1, "--epochs", 2, "--storage", tmp_path
    done = run(source, *arguments, RAY_ADDRESS=nodes.address, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    assert all(f"rank {rank}: 512 samples, loaded by 1 other actors" in done.stdout for rank in range(2)), done.stdout


ABSENCES = """
import os, sys
import unstall

def attempt(loader):
    try:
        print(sum(1 for _ in loader))
    except Exception as error:
        print(type(error).__name__, error)

loader = unstall.DataLoader(range(1000), num_workers=1, backend="ray", prefetch_factor=2)
sys.modules["ray"] = None
attempt(loader)
del sys.modules["ray"]
attempt(loader)
os.environ["RAY_ADDRESS"] = sys.argv[1]
next(batches := iter(loader))
sys.modules["ray"].shutdown()
attempt(batches)
print(sys.modules["ray"].is_initialized())
print(next(batches := iter(loader)).item(), flush=True)
os.kill(os.getpid(), 9)
"""


def test_no_ray_no_cluster_a_shutdown_and_a_killed_main_process(nodes, run):
    lines = [line for line in run(ABSENCES, nodes.address).stdout.splitlines() if not line.startswith(("[", "\x1b"))]
    no_ray, no_cluster, shut_down, restarted_by_itself, first = lines
    assert no_ray.startswith("ImportError")
    assert "pip install 'unstall[ray]'" in no_ray
    assert "ray start --head" in no_cluster
    assert shut_down.startswith("RuntimeError Ray was shut down")
    assert (restarted_by_itself, first) == ("False", "0")
