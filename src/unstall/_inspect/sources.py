"""What can be known of the way in which a library's stream reads its shards. No library is imported here."""

from typing import Any

from unstall._inspect import huggingface
from unstall._util.package import package_of


def _webdataset_stages(dataset: Any) -> list[Any]:
    stages = getattr(dataset, "__dict__", {}).get("pipeline")
    if type(stages) is not list:
        return []
    return [stage for stage in stages if package_of(type(stage).__module__) == "webdataset"]


def resamples(dataset: Any) -> bool:
    """Whether each worker draws its shards with replacement, so that two may read the same by chance."""
    return any(type(stage).__name__.startswith("Resampled") for stage in _webdataset_stages(dataset))


def number_of_shards(dataset: Any) -> int | None:
    """How many workers, of all ranks together, can each have a share of a stream. None if that is not known."""
    if huggingface.is_stream(dataset):
        return int(dataset.n_shards)
    for stage in _webdataset_stages(dataset):
        if type(stage).__name__ == "SimpleShardList":
            return len(stage.urls)
    return None


def ranks_that_share(dataset: Any, world_size: int) -> int:
    """Between how many ranks a stream is known to split itself."""
    if huggingface.is_stream(dataset):
        return huggingface.ranks_that_share(dataset)
    stages = getattr(dataset, "__dict__", {}).get("pipeline") if _webdataset_stages(dataset) else ()
    splits_by_node = any(getattr(stage, "__name__", None) == "split_by_node" for stage in stages or ())
    is_litdata = any(package_of(base.__module__) == "litdata" for base in type(dataset).__mro__)
    return world_size if splits_by_node or is_litdata else 1
