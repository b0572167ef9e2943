"""Whole replays in which the libraries, the variables or the compilers' caches matter."""

import shutil

import pytest

from ranktrace._analyzer.trace.opening import open_run
from tests.commands import PROGRAMS, ask, trace

pytestmark = pytest.mark.matrix

# Stands in for the package. It lies outside the project, so that it is not taken for source.
FLASH_ATTN = """
import os
__version__ = {version!r}
def attend(scores):
    return scores * {factor} * (2 if os.environ.get("FLASH_ATTENTION_SCALE") else 1)
"""
COMPILED = """
import os
import torch
from torch._dynamo.utils import counters
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with torch.no_grad():
    inputs = torch.compile(lambda x: x.sin() + 1)(torch.ones(2, 3))
assert counters["inductor"]["fxgraph_cache_hit"] or "FIRST" in os.environ
model(inputs).mean().backward()
optimizer.step()
"""


def test_a_variable_is_restored_and_another_version_is_named(tmp_path):
    project, packages = tmp_path / "project", tmp_path / "site-packages"
    project.mkdir()
    packages.mkdir()
    shutil.copy(PROGRAMS / "late_kernels.py", project / "train.py")
    (packages / "flash_attn.py").write_text(FLASH_ATTN.format(version="2.7.4", factor=1))
    variables = {"PYTHONPATH": str(packages), "FLASH_ATTENTION_SCALE": "1"}
    assert trace("record", "-o", "run", "train.py", cwd=project, **variables).returncode == 0
    assert open_run(project / "run").rank(0).versions["flash_attn"] == "2.7.4"
    assert ask("replay", "run", "--step", 1, cwd=project)["exact"]

    (packages / "flash_attn.py").write_text(FLASH_ATTN.format(version="2.8.3", factor=1.5))
    cause = ask("replay", "run", "--step", 1, cwd=project)["cause"]
    assert cause["message"] == "The environment differs: flash_attn was 2.7.4 and is 2.8.3."


def test_a_seed_from_the_job_id_is_suspected_and_can_be_given_again(tmp_path):
    # Not a global generator, whose recorded seed a replay would repeat anyway.
    own = "generator=torch.Generator().manual_seed(int(os.environ['SLURM_JOB_ID']))"
    script = (PROGRAMS / "ranks.py").read_text().replace("randn(2, 3)", f"randn(2, 3, {own})")
    (tmp_path / "train.py").write_text(script)
    assert trace("record", "-o", "run", "train.py", cwd=tmp_path, SLURM_JOB_ID="1").returncode == 0
    words = ["replay", "run", "--step", 1]
    other = trace(*words, cwd=tmp_path, SLURM_JOB_ID="2").stdout
    assert "another SLURM_JOB_ID" in " ".join(other.split())
    assert "Step 1 replayed exactly" in trace(*words, cwd=tmp_path, SLURM_JOB_ID="1").stdout


def test_inductor_finds_what_the_recording_compiled_under_each_method(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    (tmp_path / "train.py").write_text(COMPILED)
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "FIRST": "1"}
    done = trace("record", "-o", "run", "train.py", cwd=tmp_path, **variables)
    assert done.returncode == 0, done.stderr
    for method in ("overlay", "read-only", "landlock"):
        done = trace("replay", "run", "--step", 0, cwd=tmp_path, PYTHON_RANKTRACE_SANDBOX=method)
        assert "Step 0 replayed exactly" in done.stdout, done.stdout + done.stderr
