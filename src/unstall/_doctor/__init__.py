"""The doctor says how long training waits for data, why, and what to change.

It serves both ``loader.report()`` and the command ``unstall doctor``, in four stages:

1. Recorded, in ``recording/``. A loader tells its `Events` of each call, task and decision, and they are summed into a
   `Stats`. ``loaders.py`` reads the loader's configuration into a `Setup`.
2. Measured, in ``measures.py``. `Measures` derives the rates from those two, and splits the wait by cause.
3. Found, in ``findings/``. Pure functions turn the measures into `Finding`s, with evidence and advice.
   ``diagnosis.py`` holds a loader's measures and findings together, and compares ranks.
4. Written, by ``text.py`` for a terminal, by ``page.py`` and ``charts.py`` as HTML, by ``report.py`` as the public
   `Report` and its JSON, and by ``command/chrome_trace.py`` for Perfetto. ``formatting.py`` writes their numbers.

``command/`` is ``unstall doctor`` itself. It runs a script, records torch's loaders as well as unstall's, and gathers
the stats of every process.
"""
