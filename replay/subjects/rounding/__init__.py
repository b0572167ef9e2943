"""Finds, on the tape of a backward pass, where a low precision loses information.

Each layer of a 16-bit model rounds its result, and that is harmless. So the results of matrix
products, convolutions, attention and recurrent layers are taken to be exact. All other arithmetic
is done again in a wider dtype, and normally agrees with the step's to within a percent.

- `shadow.py`    Runs the tape beside its wider copy, and collects the losses.
- `loss.py`      `InformationLoss`, and the path of rounded values that leads to one.
- `measures.py`  Tests on tensors: is a signal swallowed, have distinct values collapsed?
- `integers.py`  Casts to an integer dtype that drop what the program goes on to use.
- `effect.py`    Measures whether an error among the activations changes the gradient.
"""
