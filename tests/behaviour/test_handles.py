"""What a dataset opens before its workers are forked."""

import contextlib
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest
from torch.utils import data

import unstall

from toys import Apply, slowly, values

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can open a descriptor anew")


def read_row(file, index):
    file.seek(index * 10_000)
    time.sleep(0.001)
    return file.read(1)[0]


@pytest.mark.many_cases
@pytest.mark.parametrize("mode", ["shared", "torch"])
@pytest.mark.parametrize("how", ["rb", "r+b", "temporary"])
def test_a_file_that_is_read_with_seek_gives_the_right_rows(system, tmp_path, how, mode):
    rows = np.arange(60, dtype=np.uint8).repeat(10_000).tobytes()
    (tmp_path / "rows").write_bytes(rows)
    with tempfile.TemporaryFile() if how == "temporary" else open(tmp_path / "rows", how) as file:
        if how == "temporary":
            file.write(rows)
            file.flush()
        loader = unstall.DataLoader(Apply(60, lambda index: read_row(file, index)), 4, num_workers=3, mode=mode)
        assert values(loader) == values(loader) == list(range(60))


def test_a_stream_that_seeks_gets_its_own_offset(tmp_path):
    class Rows(data.IterableDataset):
        def __iter__(self):
            return (read_row(file, index) for index in range(data.get_worker_info().id, 60, 3))

    (tmp_path / "rows").write_bytes(np.arange(60, dtype=np.uint8).repeat(10_000).tobytes())
    with open(tmp_path / "rows", "rb") as file:
        assert values(unstall.DataLoader(Rows(), num_workers=3)) == list(range(60))


def test_a_stream_that_shards_its_lines_gets_them_all_in_each_epoch(tmp_path):
    class Lines(data.IterableDataset):
        def __iter__(self):
            return (int(line) for number, line in enumerate(file) if number % 2 == data.get_worker_info().id)

    (tmp_path / "lines").write_text("".join(f"{number}\n" for number in range(4000)))
    with open(tmp_path / "lines") as file:
        loader = unstall.DataLoader(Lines(), 100, num_workers=2)
        assert sorted(values(loader)) == sorted(values(loader)) == list(range(4000))


@pytest.mark.parametrize("how", ["r", "r+"])
def test_h5py(tmp_path, how):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset(
            "rows", data=np.arange(200).repeat(500).reshape(200, -1), chunks=(1, 500), compression="gzip"
        )
    with h5py.File(tmp_path / "rows.h5", how) as file:
        loader = unstall.DataLoader(Apply(200, slowly(lambda index: file["rows"][index][-1], 0.0005)), 8, num_workers=3)
        assert values(loader) == values(loader) == list(range(200))


def test_sqlite3(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "rows.db")) as conn:
        conn.execute("create table rows (id integer primary key, text)")
        conn.executemany("insert into rows values (?, ?)", [(index, "x" * 5000 + str(index)) for index in range(600)])
        conn.commit()

        def load(index):
            return int(conn.execute("select text from rows where id = ?", (index,)).fetchone()[0][5000:])

        loader = unstall.DataLoader(Apply(600, load), 8, num_workers=3)
        assert values(loader) == values(loader) == list(range(600))


class Holder(Apply):
    def __init__(self, handle):
        super().__init__(8)
        self.handle = handle


def test_a_shared_connection_or_pipe_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        with pytest.warns(UserWarning, match=r"a connection to \('127.0.0.1'"):
            list(unstall.DataLoader(Holder(client), num_workers=2))

        def reconnect(_):
            data.get_worker_info().dataset.handle = socket.create_connection(server.getsockname())

        assert len(list(unstall.DataLoader(Holder(client), num_workers=2, worker_init_fn=reconnect))) == 8
    with subprocess.Popen(["true"], stdout=subprocess.PIPE) as decoder, pytest.warns(UserWarning, match="a pipe"):
        list(unstall.DataLoader(Holder(decoder), num_workers=2))


def test_the_main_process_may_read_the_file_after_the_fork(system, tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(256)) * 400)
    with open(tmp_path / "rows", "rb") as file:
        file.read(1)
        dataset = Apply(60, lambda index: (file.seek(8192 + index), file.read(1)[0])[1])
        batches = iter(unstall.DataLoader(dataset, 4, num_workers=2))
        file.seek(50_001)
        file.read(1)
        assert values(batches) == list(range(60))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_threads_would_share_is_named(workers):
    class Rows(Holder):
        def __getitem__(self, index):
            return self.handle.seek(index)

    with open(__file__, "rb") as file, pytest.warns(UserWarning, match="threads share its offset"):
        list(unstall.DataLoader(Rows(file), num_workers=workers, threads_per_worker=2))
