"""A library that moves tensors without c10d leaves a gap, and no clean result on collectives."""

from ranktrace._analyzer.check.engine import check
from ranktrace._analyzer.trace.opening import open_run

# DeepEP needs several GPUs, so a module of its name stands in.
_LIBRARY = """
class Buffer:
    def __init__(self, group):
        self.group = group
"""
_PROGRAM = """
import deep_ep, torch, torch.distributed as dist
dist.init_process_group("gloo")
buffers = [deep_ep.Buffer(dist.group.WORLD) for _ in range(2)]
dist.all_reduce(torch.ones(3))
dist.barrier()
dist.destroy_process_group()
"""


def test_the_rules_on_collectives_say_what_they_could_not_see(forker, tmp_path):
    (tmp_path / "deep_ep.py").write_text(_LIBRARY)
    (tmp_path / "train.py").write_text(_PROGRAM)
    done = forker.run(tmp_path / "train.py", cwd=tmp_path, ranks=2, record_into="run")
    assert done.returncode == 0, done.stderr
    run = open_run(tmp_path / "run")
    (gap,) = run.rank(1).of_kind("gap")
    assert gap.stack[0].line == 4
    cause = "transfers through DeepEP bypass torch.distributed, and are not recorded"
    skipped = {each.rule for each in check(run).skipped if each.reason == cause}
    assert skipped == {"collective-hang", "collective-mismatch", "collective-wrong-result"}
