"""Writes a capsule, inside training, while the agent replays the step. It changes no tensor.

- `tape.py`        The op watcher that the agent installs.
- `op_capture.py`  Decides whether one call becomes an op on the tape, data, or nothing.
- `mirror.py`      Tracks what the tape's run will find in each storage, and so what data it needs.
- `builder.py`     Gathers the entries, tables and data, and writes the file.
"""
