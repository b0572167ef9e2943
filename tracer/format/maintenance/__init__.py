"""Rewrites traces. None of this runs while the recorded process is training.

compact        turns a process's segments into one compressed file
drop_detail    shrinks an old segment, to keep a run within `--max-size`
concatenate    joins ranges of events from several traces, for a replay's own trace
redacted_copy  copies a trace without its secrets, for `trace pack`
sample_hashes  hides the hashes of single samples in such a copy
"""
