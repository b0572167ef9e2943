"""Runs the recorded command once, from one start, and records it as a trace of its own.

- `runner.py`          `AttemptRunner` makes attempts; `ReplayAttempt` is what one has shown.
- `agent_config.py`    Works out from the recording what each rank's agent must do.
- `nodes.py`           The commands that start the ranks, for one node or several.
- `allocation.py`      Adapts their variables to today's GPUs, job and nodes.
- `rendezvous.py`      Rewrites the address at which their ranks meet.
- `changes.py`         How a replayed rank's versions and variables differ from the recorded.
- `process.py`         Runs those, and waits for the agents' reports.
- `sandboxed_job.py`   Starts a command in the sandbox, and kills it with all its processes.
- `progress.py`        The progress bar.
- `debugger_relay.py`  Connects the terminal to `--pdb` in a rank.
- `save_run.py`        Turns an attempt into an ordinary run, for `-o`.
"""
