"""Finds wrong data while a loader runs. Each fault is a finding of the report, and most are a `DataWarning` too.

- ``data_audit``: follows the loader's calls, and runs the checks.
- ``subject``: what the checks know of the loader, and of its current epoch.
- ``lengths``: empty epochs, and those that disagree with ``len()``.
- ``streams``: workers that read the same samples.
- ``repeats``: shuffles and random draws that repeat.
- ``ranks``: ranks that read the same samples, or unequal amounts, or data that is sharded twice.
- ``dataset_digests``: whether two ranks have the same dataset.
"""
