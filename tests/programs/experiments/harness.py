"""Runs all experiments on one step of each of many small programs, in one launch.

A file here sets `RANKS`, marks functions as `faulty` or `correct`, and ends with `main()`.
tests/replay/experiments/test_programs.py reads the marks and judges the outcomes. To work on a few:
`pytest tests/replay/experiments/test_programs.py -k NAME`. The programs of a file whose name has
`frameworks` in it are slow to import, so `make test` leaves them to `make test-matrix`.

Each program has a forked process of its own, and a process group if `RANKS` is above 1.
"""

import gc
import os
import sys
import traceback
from pathlib import Path

import torch
import torch._dynamo  # the first optimizer imports it, which would take a second in each fork
import torch.distributed as dist

from tests.experimenting import DEFAULT_STEP, experimenting, has_compiled_code

_programs = {}


def faulty(experiment, *, step=DEFAULT_STEP, severity=None, says=None):
    """Must give this finding and no other alarm, at a line that ends in `# culprit`.

    The experiments run on `step`. The finding's message has `says` as a part. Without `severity`
    it is a warning or an error.
    """
    return _register(step)


def correct(*experiments, step=DEFAULT_STEP, skipped=None):
    """Looks like a fault of these experiments. They must run, and nothing may raise an alarm.

    With `skipped` they must not run, and for a reason that has this as a part.
    """
    return _register(step)


def _register(step):
    def register(program):
        _programs[program.__name__] = (program, step)
        return program

    return register


def main():
    gc.collect()
    gc.freeze()  # or each recording would search all that the imports have made
    if "--unforked" in sys.argv:  # CUDA does not survive a fork
        _run(sys.argv[1], eager="--eager" in sys.argv)
        return
    for name in sys.argv[1:] or _programs:
        if _run_forked(name, eager=False) and has_compiled_code(Path(name).absolute()):
            _run_forked(name, eager=True)


def _run_forked(name, eager):
    """Return whether the program ended well. If not, `NAME.failure` says why."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status:
            with open(f"{name}.failure", "a") as file:
                print(f"exit status {status}", file=file)
        return status == 0
    failure = Path(f"{name}.failure").absolute()
    try:
        _run(name, eager)
    except BaseException:
        failure.write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def _run(name, eager):
    program, step = _programs[name]
    if "RANK" in os.environ:
        store = Path(f"{name}.store{int(eager)}").absolute()
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    with experimenting(name, step, eager=eager):
        program()
    if dist.is_initialized():
        dist.barrier()
