"""Brings the parameters of DeepSpeed's ZeRO stage 3 in line with its restored master weights.

Its checkpoints hold the masters alone. It also keeps small parameters gathered from step to step,
and those copies are in no snapshot.
"""

import sys

from ranktrace._tracer.adapters import deepspeed
from ranktrace._tracer.runtime.recorder import Recorder

_STAGE_THAT_SHARDS_PARAMETERS = 3


def refresh_zero_parameters(recorder: Recorder) -> None:
    """Do what DeepSpeed does after an update. It gathers, so all ranks must call this together."""
    module = sys.modules.get(deepspeed.MODULE)
    if module is None:
        return
    for engine, _ in recorder.labels.items():
        if not isinstance(engine, module.DeepSpeedEngine):
            continue
        if engine.zero_optimization_stage() == _STAGE_THAT_SHARDS_PARAMETERS:
            zero = engine.optimizer
            zero.checkpoint_event_prologue()
            for group in range(len(zero.fp32_partitioned_groups_flat)):
                zero._reassign_or_swap_out_partitioned_parameters(group)
            zero.checkpoint_event_epilogue()
