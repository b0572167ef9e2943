"""The subject `compiled`: a call of compiled code that the training is about to make.

The call is first made for the experiment, eagerly and compiled, and all that it changed is undone.
The training's own call comes afterwards, and is left alone.

- `observer.py`       Chooses the calls to examine.
- `torchscript.py`    Pairs traced and scripted code with the Python that it was made from.
- `call.py`           `CompiledCall`, which makes the call again and collects its results.
- `python_state.py`   Finds the objects that a call can reach, and puts them back as they were.
- `tensor_state.py`   The same for tensors, with the dispatch mode that watches an eager run.
- `stand_ins.py`      What replaces the training's autograd graph and iterators meanwhile.
- `results.py`        What is kept of one run.
- `sketches.py`       Reduces a result to a short vector, from which distances are estimated.
- `comparison.py`     Tells a real difference from rounding and from other random draws.
- `origin.py`         Finds the module and line at which a difference arises.
- `torch_private.py`  The private APIs of Dynamo, TorchScript, DDP and FSDP that these need.
"""
