"""The subject `saved`: the files and the exported modules of one step, beside the trained models.

An export is any module that is new in the step, or whose weights were changed without an update:
one that the job has loaded, converted, traced, or merged an adapter into.

- `observer.py`       Copies the trained models as the step begins, and gathers files and exports.
- `observed.py`       `SavedInStep`, which is what experiments are given.
- `trained.py`        Knows which models are trained, and copies them.
- `calls.py`          Keeps the latest real input and output of each module that the program calls.
- `writers.py`        Observes the functions that write tensors and programs to files.
- `module_copies.py`  Copies a module, and runs the copy in eval mode.
- `values.py`         Finds one tensor's values in others: equal, rounded, rearranged or merged.
- `contents.py`       What the files of a step hold of one trained model.
- `origin.py`         Tells from its values whether an export stands for a trained model.
- `outputs.py`        Measures how far two modules' outputs are apart.
- `torch_private.py`  The function behind every save of a distributed checkpoint.
"""
