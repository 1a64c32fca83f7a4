"""All looking into the user's objects and code: what they hold, and whether they have changed.

Change detection, from the top down:

- ``fingerprint``: the entry points. Each digests everything that some objects can reach.
- ``fields``: the same with a digest for each attribute, for ``cache``.
- ``shallow``, ``snapshot``, ``records``, ``file_positions``: a worker's checks, which leave unread records alone.
- ``scratch``: the attributes that libraries change without harm.
- ``walk``: the queue, the budget and the digest of one walk.
- ``visits``: what the walk does with each kind of object.
- ``kinds``: which kind an object is, and whether it is a handle or shared memory.
- ``estimates``: what reading a long container would cost.
- ``mappings``: asks Linux about shared memory that an object does not show.

Building blocks, which import neither torch nor NumPy:

- ``children``: lists an object's attributes, slots and items.
- ``ownership``: tells the user's code from a library's.
- ``code``: the names that a function's bytecode uses.

Single questions:

- ``long_lists``, ``edits``: which lists ``pack`` may replace, and which attributes a class may edit.
- ``python_objects``: which attribute takes the most memory in Python objects, for the doctor.
- ``unpicklable``: which part of an object cannot be pickled, for error messages.
- ``paths``: the name of an object that has changed.
- ``copies``: whether ``collate_fn`` could tell a copy of a sample from the sample.
- ``draws``: whether loading a sample drew random numbers.
- ``first_use``: when a stored generator is first used.
- ``call_trace``: what one call of the user's code stores.
- ``worker_init``: whether what ``worker_init_fn`` did may outlast the epoch.
- ``batching``: whether a dataset loads a batch in one call, and whether the batch can be split.
- ``main_script``: which of the script's definitions a spawned worker gets by importing it.
- ``module_globals``: copies the globals of the user's modules to Ray's actors.
- ``bytecode``: digests of the user's functions, to compare those of Ray's actors with.
"""
