"""The experiments of `trace verify`, one to a file.

Each file is named after its experiment and defines `run`, whose docstring is the manual. Nothing
has to be registered. `verify/experiment.py` explains the `@experiment` decorator, and `subjects/`
has what experiments are run on. They run inside the replayed training process.
"""
