"""``unstall doctor``: runs a script, observes its loaders in every process, and writes the report.

`cli` runs the script in the command's own process. There, and in each process that the script launches, an `observer`
saves the stats of every loader into the `spool`, a folder that they share. `torch_loaders` and `torch_fetching` make
torch's loaders record too, and `origins` finds the line that made each loader. At the end `cli` reads the spool and
hands it to `outputs`. If the script is killed first, the `standby` process does that in its place.
"""
