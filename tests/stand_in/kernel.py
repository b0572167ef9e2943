"""The Triton kernel's launches on a stand-in, whose stores arrive in their stream's order."""

import weakref

import numpy as np
import torch

from ranktrace._tracer.fingerprint import host
from ranktrace._tracer.fingerprint.fused import choice, table
from ranktrace._tracer.fingerprint.fused.launcher import KernelLauncher
from ranktrace._tracer.fingerprint.fused.table import Field

_ARRIVED = (1).to_bytes(8, "little")
_forms_of = weakref.WeakKeyDictionary()  # by launch; a plan may outlast the stand-in that made it


def queue_the_interpreters_stores(patch, runtime):
    """The kernel itself runs, on a copy of the ring. What it changes there is then queued."""
    launch = KernelLauncher._launch

    def launch_on_a_copy(self, tiles, fields, jobs, scratch, ring, slot_start, is_last):
        before = ring.numpy().copy()
        after = before.copy()
        launch(self, tiles, fields, jobs, scratch, torch.from_numpy(after), slot_start, is_last)
        changed = np.flatnonzero(after != before)[::-1]  # so that the arrival word comes last
        runtime.queue_stores([(ring.data_ptr() + int(at), after[at].tobytes()) for at in changed])

    patch(KernelLauncher, "_launch", launch_on_a_copy)


def let_c_play_triton(patch, runtime):
    """The C kernel computes what the table asks for, which is some thousand times faster."""
    plan = table.plan

    def plan_and_remember(forms, value_offsets):
        planned = plan(forms, value_offsets)
        _forms_of.update(dict.fromkeys(planned.launches, forms))
        return planned

    class Launcher:
        def __init__(self, _device):
            pass

        def fill(self, slot, _stream, launches, tensors):
            start = slot.memory.data_ptr() + slot.start
            stores = []
            for launch in launches:
                stores += _stores_of(launch, _forms_of[launch], tensors, start)
            runtime.queue_stores([*stores, (start - len(_ARRIVED), _ARRIVED)])

    patch(table, "plan", plan_and_remember)
    patch(choice, "KernelLauncher", Launcher)
    patch(choice, "_is_interpreted", lambda _: False)  # and Triton is not even imported


def _stores_of(launch, forms, tensors, start):
    chosen = [tensors[position] for position in launch.positions]
    rows = host.fingerprint(chosen, [forms[position][-1] for position in launch.positions])
    results, values = launch.fields[Field.RESULT].tolist(), launch.fields[Field.VALUE].tolist()
    stores = []
    for tensor, row, result, value in zip(chosen, rows, results, values, strict=True):
        stores.append((start + 8 * result, row.tobytes()))
        if value != table.NO_VALUE:
            stores.append((start + 8 * value, host.padded_value(tensor)))
    return stores
