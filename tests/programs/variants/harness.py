"""Records many small programs in one launch, each into a run of its own.

A file here sets `RANKS`, marks functions as `faulty` or `correct`, and ends with `main()`.
tests/analyzer/rules/test_variants.py reads the marks and judges the runs. To work on a few:
`pytest tests/analyzer/rules/test_variants.py -k NAME`. The programs of a file whose name has
`frameworks` in it are slow to import, so `make test` leaves them to `make test-matrix`.
"""

import gc
import os
import sys
import warnings

import torch
import torch.distributed as dist

import ranktrace

_programs = {}


def faulty(rule, *, step, blame=None, severity=None, remedy=None, level=None):
    """Must give this finding and no other alarm, at a line that ends in `# culprit`.

    The finding has this `step`, blames exactly the ranks in `blame`, and has `remedy` as a part of
    its remedy. Without `severity` it is a warning or an error, or info if that is the rule's own.
    `level` is the level at which the program is recorded.
    """
    return _register(level)


def correct(*rules, level=None):
    """Looks like a fault of these rules, and must give no alarm, nor any finding of theirs."""
    return _register(level)


def _register(level):
    def register(program):
        _programs[program.__name__] = (program, level)
        return program

    return register


def main():
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    for name in sys.argv[1:] or _programs:
        gc.collect()
        gc.freeze()  # or each recording would search all that the imports have made
        program, level = _programs[name]
        torch.manual_seed(0)
        with warnings.catch_warnings(), ranktrace.record(name, level=level):
            warnings.simplefilter("always")
            program()
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
