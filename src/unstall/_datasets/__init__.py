"""Datasets that take less memory or less time: ``PackedList``, ``pack`` and ``cache``. They serve any loader."""
