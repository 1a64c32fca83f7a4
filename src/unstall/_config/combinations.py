"""The rules that involve several options, and hold for any dataset. It imports no torch."""

from collections.abc import Mapping
from typing import Any, NoReturn


def check_combination(options: Any, has_workers: bool, has_auto_workers: bool) -> None:
    """Raise ValueError if two options cannot be used together. `options` has an attribute for each."""
    _check_ray(options, has_workers)
    if options.mode == "torch":
        _check_for_torch_mode(options, has_auto_workers)


def _check_ray(options: Any, has_workers: bool) -> None:
    uses_ray = options.backend == "ray"
    ray_options = options.ray_options
    if ray_options is not None and not (uses_ray and isinstance(ray_options, Mapping)):
        raise ValueError(f"ray_options should be a dict, and needs backend='ray', but got {ray_options!r}")
    if uses_ray and not has_workers:
        raise ValueError("backend='ray' needs num_workers > 0, which is the number of actors")
    if uses_ray and options.image_cache_bytes:
        raise ValueError("image_cache_bytes cannot be used with backend='ray', whose actors share no memory")


def _check_for_torch_mode(options: Any, has_auto_workers: bool) -> None:
    def refuse(argument: str) -> NoReturn:
        raise ValueError(
            f"{argument} cannot be used with mode='torch', "
            "whose random draws depend on which worker loads each sample, and in which order."
        )

    if has_auto_workers:
        refuse("num_workers='auto'")
    if options.threads_per_worker > 1:
        refuse("threads_per_worker")
