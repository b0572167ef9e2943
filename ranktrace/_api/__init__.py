"""The public functions and classes that read runs. `ranktrace` imports each on first use.

run       `open_run` and `Run`: tables and whole tensors
answers   `check` and `diff`, and the records that they return
replays   `replay`, and the records that it returns
verifying `verify`
testing   `TrainingTrace`, the object behind the pytest fixture

The records here are plain, stable copies of the analyzer's own results, which may change freely.
"""
