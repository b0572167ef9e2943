"""What tests ask of the runs of tests/programs/large_state.py, on any device."""

import json
import zlib

from ranktrace._tracer.format.tensor_files import tensor_files_in

BASE_BYTES = 5 * (4 << 20)
TRAINED_BYTES = 2 << 20  # the head and its momentum


class LargeStateRun:
    def __init__(self, done, name):
        self.path = done.folder / name
        self.messages = [line for line in done.stderr.splitlines() if line.startswith("trace:")]
        paths = sorted(done.folder.glob(f"{name}-*.json"))
        self.facts = [json.loads(path.read_text()) for path in paths]

    def snapshots(self, rank=0):
        return {file.step: file for file in tensor_files_in(self.path / f"rank{rank}.tensors")}

    def assert_true_snapshots(self, steps, but_for=()):
        """Every rank has just these, and each holds that rank's own state at its moment."""
        for rank, facts in enumerate(self.facts):
            snapshots = self.snapshots(rank)
            assert [step for step in snapshots if step not in but_for] == steps
            for step in steps:
                file = snapshots[step]
                file.verify()
                truth = facts["digests"][str(step)]
                assert {path: zlib.crc32(file.load(path)) for path in truth} == truth, (rank, step)

    @property
    def shared_bytes(self):
        """Rounded down to megabytes, which leaves out the files' headers."""
        return sum(path.stat().st_size for path in self.path.rglob("shared-*")) >> 20 << 20

    @property
    def copied_bytes(self):
        return sum(sum(facts["copied"]) for facts in self.facts)
