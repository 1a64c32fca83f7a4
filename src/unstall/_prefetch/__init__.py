"""``unstall.prefetch``: background loading for any iterable, with no workers.

The *source* is the user's iterable, and the *consumer* is the thread that calls ``next()``.

    wrapper     what the user holds; each ``iter()`` of it begins a pass
    iterator    one pass, as the consumer sees it
    state       what the passes share: the thread, and the choice between a new pass and going on with the last
    buffer      the batches of one pass that are read ahead
    source      the calls into the user's iterable, all made on the thread of `background`
    history     how far a source has been read
    conversion  a DataLoader is not wrapped, but converted
"""
