"""Step 4 of a batch: starting, supervising and stopping workers. It knows nothing of samplers.

`base` defines what a pool is, and `linux`, `portable` and `ray` each implement it. `supervisor` wraps a pool, and
deals with workers that die or hang. Workers that are not forked get the dataset from `pickled_dataset`.
"""
