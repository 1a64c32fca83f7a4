"""Step 3 of a batch: the executors, which turn the order of a pass into batches. ``base`` has their interface.

- ``in_process`` and ``threaded`` load in the main process.
- ``round_robin`` gives whole batches to each worker in turn, as torch does.
- ``shared`` is the default. Its ``dispatcher`` has a ``planner`` and ``scheduling`` make tasks within the ``limits``,
  and a ``router`` give them to workers as the ``loading_facts`` allow. It also has a ``memory_watch`` and ``notices``.

At each epoch the ``worker_manager`` makes an ``inspection`` of the dataset, to see whether its workers can stay. If
they cannot, it makes a new ``worker_factory``, whose ``worker_policy`` says how the new ones are used, and whose
``lifetime`` says for how long.
"""
