"""Reads one copy of an iterable dataset, in a worker or in the main process, so that any position can be resumed.

reader      begins each pass, and gives its batches
recorder    counts them, and now and then takes the stream's state or a check
replay      brings a new copy to a recorded position: by a state, and by reading the rest again
"""
