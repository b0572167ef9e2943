"""Hides the dummy optimizer step with which torchtitan builds state before it saves or loads.

Its containers of optimizers need no adapter, since any optimizer that holds others is a wrapper.
"""

import functools
import sys
from types import ModuleType

from ranktrace._tracer.adapters.distributed_checkpoint import build_state
from ranktrace._tracer.runtime.patching import intercept
from ranktrace._tracer.runtime.recorder import Recorder

MODULE = "torchtitan.components.optim.optimizer"


def install(recorder: Recorder, module: ModuleType) -> None:
    """Observe the function that makes the dummy step, here and for those who import it later."""
    intercept(recorder, module, "init_optim_state", functools.partial(build_state, recorder))
    home = sys.modules[module.init_optim_state.__module__]
    vars(home)["init_optim_state"] = module.init_optim_state
