"""Settings and saved states for the tests beside this file. Nothing here iterates over a loader."""

import unstall
from unstall._config.arguments import read_settings
from unstall._iterator.compatibility import shape_of
from unstall._iterator.state_format import SavedState
from unstall._sampling.history import SavedHistory


def settings_of(dataset, *arguments, **options):
    loader = unstall.DataLoader(dataset, *arguments, **options)
    return read_settings(loader, loader._index_sampler)


def state_of(settings, **fields):
    """A state that a loader with these settings saved between passes, but for the fields that are given."""
    saved = SavedState(
        shape=shape_of(settings),
        history=SavedHistory(1, 5, None, ()),
        generators={},
        epochs=(),
        position=None,
        worker_states=None,
        pass_number=0,
        steps=0,
    )
    return saved._replace(**fields)
