"""While one rank stands in `--pdb`, the others outwait their process group's timeout.

tests/gpu/test_nccl.py runs the class under NCCL.
"""

import subprocess
import sys

import pytest

from tests.commands import PROGRAMS, ROOT, despite_gloo_exit_race, environment, python_on, run

TRACE = [sys.executable, "-P", "-m", "ranktrace"]
# A rank that gives up ends the job, and with it the debugger, before the word is printed.
COMMANDS = "import time; time.sleep(15)\np 'still ' + 'alive'\ncontinue\n"


@pytest.fixture
def device_type():
    return "cpu"


@pytest.mark.matrix
class TestDebugger:
    def test_the_other_rank_waits(self, tmp_path, device_type):
        job = [*python_on(2), PROGRAMS / "impatient.py", device_type]
        variables = {"PYTHONPATH": str(ROOT), "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}
        record = [*TRACE, "record", "-o", "run", "--force", "--", *job]
        done = despite_gloo_exit_race(lambda: run(*record, cwd=tmp_path, **variables))
        assert done.returncode == 0, done.stderr
        done = subprocess.run(
            [*TRACE, "replay", "run", "--step", "3", "--pdb", "--unprotected"],
            cwd=tmp_path,
            env=environment(**variables),
            input=COMMANDS,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert "still alive" in done.stderr
