"""Datasets that take less memory or less time: ``PackedList``, ``pack`` and ``cache``. They serve any loader.

``PackedList`` is in ``packed_list``. ``columns`` lays its items out in a block of bytes, which ``blocks`` shares.

``pack`` is in ``packing``. It checks its work with ``trial``, which loads a few samples in a forked process.

``cache`` is in ``caching``. Its ``keeper`` replaces the ``store`` whenever ``changes`` finds that the dataset has
changed. The store keeps its ``samples`` ``in_memory``, and perhaps ``on_disk``.

``encoding`` turns one item or sample into bytes, for all three.

Users' pickles and cache files hold some of these paths and names, which must not change. Each says "Stored format".
"""
