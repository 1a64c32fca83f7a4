"""Decides which tasks shared workers get next, how finely batches are split, and how far ahead they are loaded.

Nothing here talks to a worker or reads a clock, so it is tested in simulation.

- ``scheduler`` follows each batch until it is delivered, and uses ``tasks`` to build its tasks.
- ``sizing`` sets the depth of the buffer, from the user's limits and the measurements in ``cost_model``.
- ``look_ahead`` chooses what to load beyond the batches that the sampler has asked for.
- ``memory_growth`` decides when a growing worker is worth replacing.
- ``autoscaler`` chooses the number of workers for ``num_workers="auto"``.
"""
