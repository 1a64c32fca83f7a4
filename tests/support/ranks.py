"""Real ranks for tests: forked processes, joined by gloo on loopback."""

import datetime
import multiprocessing
import os
import tempfile
import traceback

from torch import distributed


def on_ranks(count, body, timeout=40, dying=()):
    """Returns `body(rank)` of each rank. The ranks in `dying` are to end by themselves, and give None."""
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe() for _ in range(count)]

    def main(rank, store):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
        try:
            limit = datetime.timedelta(seconds=timeout)
            distributed.init_process_group("gloo", f"file://{store}", limit, world_size=count, rank=rank)
            result = body(rank)
            if not dying:
                distributed.barrier()
            pipes[rank][1].send((result, None))
        except BaseException:
            pipes[rank][1].send((None, traceback.format_exc()))

    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=main, args=(rank, f"{folder}/store")) for rank in range(count)]
        for process in ranks:
            process.start()
        answers = []
        for rank, (ours, _) in enumerate(pipes):
            has_answer = rank not in dying and ours.poll(2 * timeout)
            answers.append(ours.recv() if has_answer else (None, None if rank in dying else "it hung"))
        for process in ranks:
            process.join(5)
            process.kill()
            process.join()
    errors = [error for _, error in answers if error]
    assert not errors, "\n".join(errors)
    return [result for result, _ in answers]
