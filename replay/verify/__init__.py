"""The engine of `trace verify`: it checks a run, replays a step, and runs experiments on that step.

In the `trace` process, which does not import torch:

- `api.py`          The way in, for the command and for `ranktrace.verify`; start here.
- `selection.py`    Which rules and experiments `--only` and the settings choose.
- `first_steps.py`  Records the first steps of a command in the sandbox, and stops it.
- `replays.py`      Chooses the step, and replays it with the experiments.
- `save_step.py`    Chooses the step for the experiments on what the job saved.
- `findings.py`     Turns what the ranks measured into rules for the engine of `check`.
- `render.py`       The text and the JSON.

Inside training, where only the standard library, NumPy and torch may be imported:

- `experiment.py`   The `@experiment` decorator, and what an experiment yields.
- `runner.py`       Has the observers of `subjects/` watch the step, and runs the experiments.
"""
