"""Lets the ranks of one group post values to each other, and wait for them without hanging."""

import contextlib
import json
import logging
import os
import socket
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import psutil
import torch.distributed as dist

from unstall._ranks.store import group_or_default, store_of, under

_LOG = logging.getLogger("unstall")
_LONG_WAIT_SECONDS = 60.0  # a wait this long is logged
# A waiting rank asks again after this share of the time that it has waited, within these bounds.
_POLL_SHARE = 0.05
_MIN_POLL_SECONDS = 2e-5
_MAX_POLL_SECONDS = 0.1
_LOOK_FOR_DEATHS_SECONDS = 0.5
_MAX_VALUE_BYTES = 4 << 20  # a TCPStore refuses more than 8 MiB
_MAX_NAMED_RANKS = 8
_MAX_RANKS_ON_A_MACHINE = 16  # launchers number them in a row, so only so many neighbours are looked for


class SilentRankError(RuntimeError):
    """A rank has ended, or has not answered in time."""


class Channel:
    """One process's end. There is one for each process group, which lasts as long as the group.

    A store may outlive its ranks, as when torchrun restarts them. So all keys lie under a name that rank 0 makes up,
    and gives to each rank in answer to a greeting that no earlier process can have sent.
    """

    def __init__(self, group: Any) -> None:
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.owner_pid = os.getpid()
        self._global_ranks = dist.get_process_group_ranks(group)
        self.may_hold_store = self._global_ranks[self.rank] == 0
        self._group_store = store_of(group)
        self._store: Any = None  # under the common name, once that is known
        self._greeting = uuid.uuid4().hex
        self._is_connected = False
        self._topics: Counter[str] = Counter()
        self._processes: dict[int, psutil.Process | None] = {}  # by rank. None for one that cannot be seen from here
        process = [socket.gethostname(), os.getpid(), psutil.Process().create_time()]
        with self._store_errors():
            self._group_store.set(f"greeting/{self.rank}", json.dumps([self._greeting, *process]))

    @property
    def default_timeout(self) -> float:
        """The seconds that were given to ``init_process_group``."""
        return float(self._group_store.underlying_store.timeout.total_seconds())

    def new_topic(self, kind: str) -> str:
        """Return a name to post under. It is the same on all ranks, if each has asked for as many of this kind."""
        self._topics[kind] += 1
        return f"{kind}/{self._topics[kind]}"

    def connect(self, timeout: float, purpose: str) -> None:
        """Agree on the common name, unless that has been done. Call it before the methods below."""
        if self._is_connected:
            return
        self.wait(self._ranks_not_connected if self.rank == 0 else self._ask_for_name, timeout, purpose)
        self._is_connected = True
        self._look_for_processes(range(self.size))

    def _ranks_not_connected(self) -> list[int]:
        """Rank 0's part: answer the greetings of the ranks that have not confirmed, and return those ranks."""
        self._store = self._store or under(self._greeting, self._group_store)
        missing = [rank for rank in range(1, self.size) if not self._store.check([f"connected/{rank}"])]
        for rank in missing:
            greeting = self._greeting_of(rank)
            if greeting is not None:
                self._group_store.set(f"answer/{greeting[0]}", self._greeting)
        return missing

    def _ask_for_name(self) -> list[int]:
        key = f"answer/{self._greeting}"
        if not self._group_store.check([key]):
            return [0]
        self._store = under(self._group_store.get(key).decode(), self._group_store)
        self._store.set(f"connected/{self.rank}", "")
        return []

    def _greeting_of(self, rank: int) -> list[Any] | None:
        key = f"greeting/{rank}"
        if not self._group_store.check([key]):
            return None
        greeting: list[Any] = json.loads(self._group_store.get(key))
        return greeting

    def post(self, topic: str, value: str) -> None:
        """Put up this rank's short value, in place of its last one."""
        try:
            self._store.set(f"{topic}/{self.rank}", value)
        except dist.DistError as error:
            raise self._lost_store(error) from error

    def have_posted(self, topic: str, ranks: list[int]) -> list[int]:
        """Return those of these ranks that have posted a value."""
        if self._store.check([f"{topic}/{rank}" for rank in ranks]):
            return ranks
        return [rank for rank in ranks if self._store.check([f"{topic}/{rank}"])]

    def read(self, topic: str, ranks: list[int]) -> list[bytes]:
        """Return the latest values of ranks that are known to have posted."""
        values: list[bytes] = self._store.multi_get([f"{topic}/{rank}" for rank in ranks]) if ranks else []
        return values

    def post_long(self, topic: str, value: bytes) -> None:
        """Put up a value of any length, for others to take."""
        starts = range(0, len(value), _MAX_VALUE_BYTES)
        with self._store_errors():
            for piece, start in enumerate(starts):
                self._store.set(f"{topic}/{self.rank}/{piece}", value[start : start + _MAX_VALUE_BYTES])
        self.post(topic, str(len(starts)))

    def take_long(self, topic: str, rank: int, takers: int = 1) -> bytes:
        """Return what a rank is known to have put up with `post_long`. The last of the `takers` deletes it."""
        with self._store_errors():
            (count,) = self.read(topic, [rank])
            keys = [f"{topic}/{rank}/{piece}" for piece in range(int(count))]
            value = b"".join(map(self._store.get, keys))
            if self._store.add(f"{topic}/{rank}/taken", 1) == takers:
                for key in keys:
                    self._store.delete_key(key)
        return value

    def wait(self, find_silent: Callable[[], list[int]], timeout: float, purpose: str) -> None:
        """Call `find_silent` until it returns no rank. `purpose` completes "waiting for rank 1 to ...".

        Raises:
            SilentRankError: One of those ranks has ended, or `timeout` seconds have passed.
        """
        start = time.monotonic()
        log_after = _LONG_WAIT_SECONDS
        look_after = _LOOK_FOR_DEATHS_SECONDS
        ended: list[int] = []
        with self._store_errors():
            while silent := find_silent():
                waited = time.monotonic() - start
                if ended := [rank for rank in ended if rank in silent]:  # and it has not answered as it ended
                    raise SilentRankError(
                        f"{self.name_of(ended)} ended while the DataLoader waited for it to {purpose}."
                    )
                if waited > timeout:
                    raise SilentRankError(
                        f"{self.name_of(silent)} did not {purpose} within {timeout:g} seconds. It may have died, be "
                        "stuck, or not be iterating over its loader."
                    )
                if waited > log_after:
                    log_after = timeout
                    _LOG.warning(
                        "%s has yet to %s, after %g seconds.", self.name_of(silent), purpose, _LONG_WAIT_SECONDS
                    )
                if waited > look_after:
                    look_after = waited + _LOOK_FOR_DEATHS_SECONDS
                    ended = self._ended(silent)
                time.sleep(min(_MAX_POLL_SECONDS, max(_MIN_POLL_SECONDS, _POLL_SHARE * waited)))

    def _look_for_processes(self, ranks: Iterable[int]) -> None:
        """Find the ranks that run on this machine, whose end can then be seen at once."""
        with self._store_errors():
            for rank in ranks:
                greeting = self._greeting_of(rank) if abs(rank - self.rank) < _MAX_RANKS_ON_A_MACHINE else None
                if greeting is not None:
                    self._processes[rank] = _process_of(*greeting[1:])

    def _ended(self, ranks: list[int]) -> list[int]:
        self._look_for_processes([rank for rank in ranks if self._processes.get(rank) is None])
        processes = {rank: self._processes.get(rank) for rank in ranks}
        return [rank for rank, process in processes.items() if process is not None and _has_ended(process)]

    def name_of(self, ranks: list[int]) -> str:
        """Name ranks of this group by their global numbers, as launchers do."""
        numbers = ", ".join(str(self._global_ranks[rank]) for rank in ranks[:_MAX_NAMED_RANKS])
        more = f" and {len(ranks) - _MAX_NAMED_RANKS} more" if len(ranks) > _MAX_NAMED_RANKS else ""
        return f"Rank {numbers}" if len(ranks) == 1 else f"Ranks {numbers}{more}"

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise self._lost_store(error) from error

    def _lost_store(self, error: Exception) -> SilentRankError:
        first_line, _, _ = str(error).partition("\n")
        return SilentRankError(
            f"The DataLoader has lost the process group's store. Rank 0 or the launcher, which holds it, has probably "
            f"ended: {first_line}"
        )


def _process_of(host: str, pid: int, created_at: float) -> psutil.Process | None:
    if host != socket.gethostname():
        return None
    try:
        process = psutil.Process(pid)
        return process if process.create_time() == created_at else None
    except psutil.Error:
        return None


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


_channels: "weakref.WeakKeyDictionary[Any, Channel]" = weakref.WeakKeyDictionary()


def channel_of(group: Any) -> Channel:
    """Return this process's channel for a group, or for the default group if that is None."""
    group = group_or_default(group)
    if group not in _channels or _channels[group].owner_pid != os.getpid():
        _channels[group] = Channel(group)
    return _channels[group]
