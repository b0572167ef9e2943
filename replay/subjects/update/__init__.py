"""The subject `update`: one call of an optimizer's `step`.

torch's own optimizers are judged on samples of the real update. Any other optimizer is copied
before its first update, with tiny stand-ins for its weights, and judged by trials of that copy.

- `observer.py`       Follows all updates, and hands over those of the replayed step.
- `observed.py`       `ObservedUpdate`, which is what experiments are given.
- `optimizers.py`     Reads any optimizer's parameters and settings, and finds plain classes.
- `samples.py`        Samples of a real update, and what torch's rule makes of them.
- `copying.py`        Copies an optimizer, with stand-ins for its tensors.
- `outer_state.py`    The globals that an optimizer's code uses, which a trial must not change.
- `trials.py`         Runs a copy on gradients of our choice.
- `adam.py`           Recognises Adam's formula in a trial, and the mistakes that are made in it.
- `momentum.py`       Measures the momentum of SGD and its variants in a trial.
- `decay.py`          Measures what weight decay does in a trial.
- `torch_private.py`  An optimizer's hooks.
"""
