"""The job under `trace record`, seen from outside: its phase, its processes, and killing them."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil

from ranktrace._tracer.format.filesystem.globbing import sorted_glob
from ranktrace._tracer.format.launch import Launch
from ranktrace._tracer.format.run_folder import launch_folders
from ranktrace._tracer.format.shared_files import step_of_needs
from tests.commands import TRACE, environment

STEPS, SNAPSHOT_EVERY = 12, 5
_PATIENCE_SECONDS = 300


class Job:
    def __init__(self, folder):
        self.folder, self.run = folder, folder / "run"
        self.cut_snapshots = {}  # by rank: the step of the one whose writing a kill cut short
        folder.mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("job.py"), folder)
        variables = {
            "TMPDIR": str(folder),
            "XDG_STATE_HOME": str(folder / "state"),
            "PYTHONDONTWRITEBYTECODE": "",  # or each job would compile ranktrace again
        }
        options = ["-o", "run", f"--snapshot-every={SNAPSHOT_EVERY}"]
        with (folder / "progress").open("ab") as progress:
            self._record = subprocess.Popen(
                [TRACE, "record", *options, "job.py", str(STEPS)],
                cwd=folder,
                env=environment(**variables),
                stdin=subprocess.DEVNULL,
                stdout=progress,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if not self._record.stderr.closed:
            self._kill_all()
            self.wait()

    def said(self, who, what):
        """The latest such number, or 0."""
        lines = [line.split() for line in (self.folder / "progress").read_text().splitlines()]
        return max((int(line[2]) for line in lines if line[:2] == [who, what]), default=0)

    def has_ranks(self):
        return bool(self.said("rank0", "pid") and self.said("rank1", "pid"))

    def steps(self):
        return max(self.said(rank, "steps") for rank in ("rank0", "rank1"))

    def is_writing_a_snapshot(self):
        return bool(self._unfinished_snapshots("*"))

    def is_being_finished(self):
        launches = filter(None, map(Launch.load, launch_folders(self.run)))
        return any(launch.exit_status is not None for launch in launches)

    def is_finished(self):
        return self.steps() > 0 and not (self.run / "live").exists()

    def phase(self):
        if self.is_finished():
            return "finished"
        if self.is_being_finished() or any(self.run.glob("rank*.h5")):
            return "finishing"
        if self.is_writing_a_snapshot():
            return "snapshot"
        return {0: "start-up", STEPS: "exiting"}.get(self.steps(), "training")

    def wait_until(self, condition, pause=0.01):
        """Or until `trace record` has ended. Returns the seconds that it took."""
        began = time.monotonic()
        while not condition() and self._record.poll() is None:
            assert time.monotonic() < began + _PATIENCE_SECONDS, "the job hangs"
            time.sleep(pause)
        return time.monotonic() - began

    def kill(self, victim):
        """Whether the victim was still there to be killed."""
        if self._record.poll() is not None:
            return False
        if victim == "everything":
            self._kill_all()
            self._note_cut_snapshots("rank0", "rank1")
            return True
        pid = self._record.pid if victim == "record" else self.said(victim, "pid")
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            is_ours = pid and os.getpgid(pid) == self._record.pid
            if is_ours and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                os.kill(pid, signal.SIGKILL)
                self._note_cut_snapshots(victim)
                return True
        return False

    def wait(self):
        """For the orphans too, which hold its stderr. Returns what was written there."""
        return self._record.communicate(timeout=_PATIENCE_SECONDS)[1].decode()

    def _note_cut_snapshots(self, *victims):
        """The other rank's is cut too, if the victim was to write a file that they share."""
        for victim in victims:
            for step in self._unfinished_snapshots(f"*-{self.said(victim, 'pid')}-*"):
                for rank in ("rank0", "rank1"):
                    self.cut_snapshots[rank] = min(step, self.cut_snapshots.get(rank, step))

    def _unfinished_snapshots(self, process):
        begun = sorted_glob(self.run, f"live/*/{process}/tensors/snapshot-*.needs")
        return [step_of_needs(path.name) for path in begun if not path.with_suffix(".h5").exists()]

    def _kill_all(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._record.pid, signal.SIGKILL)
