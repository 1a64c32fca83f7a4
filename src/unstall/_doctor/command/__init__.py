"""``unstall doctor``: runs a script, observes its loaders in every process, and writes the report."""
