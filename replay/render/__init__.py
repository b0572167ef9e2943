"""Turns a `ReplayResult` into text and JSON.

- `common.py`     What all replays share: the first JSON keys, the verdict, and the fault.
- `recorded.py`   The replay of a recorded step, and the note that `-o` stores in its trace.
- `edited.py`     `--edited`.
- `capsule.py`    The run of a capsule.
- `precision.py`  `--precision`, for a run or a capsule.
"""
