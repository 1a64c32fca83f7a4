"""PackedList and cache in processes that are not forked. One program does much, since each start is slow."""

import multiprocessing

import pytest

PROGRAM = """
    import dataclasses, os, sys, warnings
    import torch, unstall

    def inode(packed):
        return os.fstat(packed._column.parts[0]._file.descriptor).st_ino

    @dataclasses.dataclass
    class Record:
        label: int

    class Rows:
        def __init__(self):
            self.rows, self.offset = unstall.PackedList(map(Record, range(5000))), torch.zeros((), dtype=torch.int64)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            assert type(self.rows[index]) is Record
            with open("loads", "a") as file:
                file.write("x")
            return self.rows[index].label + self.offset, inode(self.rows)

    if __name__ == "__main__":
        warnings.simplefilter("error")
        cached = unstall.cache(dataset := Rows())
        for make in (torch.utils.data.DataLoader, unstall.DataLoader):
            (labels, inodes), = make(cached, 4, num_workers=1, multiprocessing_context=sys.argv[1])
            print(labels.tolist(), set(inodes.tolist()) == {inode(dataset.rows)}, os.path.getsize("loads"))
            with warnings.catch_warnings(record=True):
                warnings.simplefilter("always")
                assert [int(cached[index][0]) for index in range(4)] == labels.tolist()
                dataset.rows = unstall.PackedList(map(Record, range(10, 5000)))
                if make is unstall.DataLoader:
                    print(os.path.getsize("loads"), flush=True)
                    os.kill(os.getpid(), 9)
            warnings.filterwarnings("ignore", "unstall.cache has dropped")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("method", "portable"), [("spawn", "0"), ("forkserver", "1")])
def test_workers_share_the_block_and_the_cache_and_a_kill_leaves_no_file(run, tmp_path, method, portable):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"needs {method}")
    done = run(PROGRAM, method, UNSTALL_PORTABLE=portable, TMPDIR=str(tmp_path))
    assert done.stdout.splitlines() == ["[0, 1, 2, 3] True 4", "[10, 11, 12, 13] True 8", "8"], done.stderr
    assert [*tmp_path.glob("unstall-cache*"), *tmp_path.glob("unstall-packed*")] == []
