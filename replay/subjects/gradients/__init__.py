"""Holds the gradients of a backward pass against the derivative of its tape.

The tape has the forward of each custom Function, and no checkpoint. So autograd on the tape, in the
step's own dtypes, gives the derivative by another way than the program's backward took.

- `weight_errors.py`       How far two gradients of each weight are apart, and what is too far.
- `function_check.py`      Judges the backward of each custom Function alone.
- `finite_differences.py`  Measures a Function's slope by calling it again.
- `opaque.py`              Estimates the error of a backward whose forward the tape cannot see.
- `deliberate.py`          The signs that a backward departs from the derivative on purpose.
- `whole_pass.py`          Compares each weight's gradient with the tape's.
- `causes.py`              Finds why they differ, as after a recomputation or an unseen write.
"""
