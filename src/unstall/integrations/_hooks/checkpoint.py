"""Lets ``torch.distributed.checkpoint`` load a checkpoint that has no state for this rank.

It asks for every key that the loader's ``state_dict()`` has, and one of those names the rank. A checkpoint of fewer
ranks lacks that key, and so does one from before version 3 of the state.
"""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from unstall._iterator.state_format import rank_keys_in
from unstall._startup.imports import when_imported

_MODULE = "torch.distributed.checkpoint"


def allow_missing_rank_keys() -> None:
    when_imported(_MODULE, _patch_planner)


def _patch_planner() -> None:
    planner_class = sys.modules[_MODULE].DefaultLoadPlanner
    original = planner_class.set_up_planner

    @functools.wraps(original)
    def set_up_planner(planner: Any, state_dict: Any, metadata: Any = None, *args: Any, **kwargs: Any) -> Any:
        if metadata is not None:
            _drop_missing_rank_keys(state_dict, "", metadata.state_dict_metadata)
        return original(planner, state_dict, metadata, *args, **kwargs)

    planner_class.set_up_planner = set_up_planner


def _drop_missing_rank_keys(value: Any, path: str, saved_paths: Mapping[str, Any]) -> None:
    if isinstance(value, dict):
        for key in rank_keys_in(value):
            if path + key not in saved_paths:
                del value[key]
    if isinstance(value, Mapping | list):
        entries: Any = value.items() if isinstance(value, Mapping) else enumerate(value)
        for name, item in entries:
            _drop_missing_rank_keys(item, f"{path}{name}.", saved_paths)
