"""The engine of `trace verify`: it checks a run, replays a step, and runs experiments on that step.

Inside training, where only the standard library, NumPy and torch may be imported:

- `experiment.py`  The `@experiment` decorator, and what an experiment yields.
- `runner.py`      Has the observers of `subjects/` watch the step, and runs the experiments.

In the `trace` process, which does not import torch:

- `catalog.py`     Reads the experiments' declarations and manuals from their files.
- `findings.py`    Turns the ranks' outcomes into findings, and joins them with those of `check`.
"""
