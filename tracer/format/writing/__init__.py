"""Appends to one process's trace while it trains.

writer          turns events, fingerprints and notes into rows, and commits them
reading_header  the part of a reading that is the same in every step
segment         one preallocated file of those rows, which survives a kill at any moment
"""
