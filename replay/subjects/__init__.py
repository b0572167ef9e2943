"""What experiments are run on. Four folders each observe one kind of subject in the replayed step.

A folder's `observer.py` has `install(recorder, examine)`, which returns an `Observer`: see
`verify/experiment.py`. All of this runs inside training, and imports only the standard library,
NumPy and torch.

- `backward/`  A backward pass, with a tape of the ops that computed its loss.
- `compiled/`  A call of compiled code, beside the same call without `torch.compile`.
- `update/`    An optimizer's update, with the weights, gradients and state from before it.
- `saved/`     What the job has just saved, beside the model that it has trained.

These analyse a subject, and have no observer:

- `predictions/`  Finds a backward pass's predictions, inputs, targets and padding, and probes them.
- `gradients/`    Holds its gradients against the derivative of its tape.
- `rounding/`     Follows the rounding on its tape.
- `isolation.py`  Runs a copy of an optimizer or a model without collectives or writes to the job.
"""
