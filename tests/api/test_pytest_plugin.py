"""The fixture `training_trace`, in a project that has modules named like ours."""

import shutil
import sys
from xml.etree import ElementTree

import pytest

from tests.commands import PROGRAMS, run
from tests.conftest import once
from tests.fabricate import fabricate, healthy

PYTEST = [sys.executable, "-m", "pytest", "-p", "ranktrace.pytest_plugin", "--basetemp=tmp"]
ALONE = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
FAILURES = {
    "test_fails_on_a_finding": "[gradients-not-cleared] step",
    "test_fails_without_training": "no training step ended",
    "test_fails_without_a_model": "nothing was recorded",
    "test_fails_without_a_recording": "no recording has ended yet",
    "test_fails_without_a_stored_run": "make it with `pytest --ranktrace-update`",
    "test_fails_on_a_change": "part ways in step 0",
    "test_fails_on_fewer_steps": "3 steps ran, and stored has 4",
    "test_fails_with_its_script": "no data here",
    "test_fails_when_its_script_hangs": "took over 1 s",
}


@pytest.fixture(scope="module")
def outcomes(shared_folder):
    """By test: None, or the message of its failure."""

    def work(folder):
        shutil.copytree(PROGRAMS / "project", folder, dirs_exist_ok=True)
        for name in ("tracer", "analyzer", "replay"):
            (folder / f"{name}.py").write_text("OWNER = 'the user'\n")
        words = ["cases.py", "--junit-xml=results.xml"]
        return run(*PYTEST, *words, cwd=folder, **ALONE)

    cases = ElementTree.parse(once(shared_folder / "project", work).folder / "results.xml")
    return {
        case.get("name"): "".join(each.get("message") for each in case) or None
        for case in cases.iter("testcase")
    }


def test_what_should_pass_passes(outcomes):
    others = {name: message for name, message in outcomes.items() if name not in FAILURES}
    assert len(others) == 7
    assert others == dict.fromkeys(others)


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_says_why(outcomes, name):
    assert FAILURES[name] in outcomes[name]


def test_the_option_stores_a_run(tmp_path):
    fabricate(tmp_path, healthy)
    (tmp_path / "test_it.py").write_text(
        "import ranktrace\n"
        "def test_it(training_trace):\n"
        "    training_trace._run = ranktrace.open_run('run')\n"
        "    training_trace.assert_matches('deep/stored')\n"
    )
    for words in (["--ranktrace-update"], []):
        done = run(*PYTEST, *words, cwd=tmp_path, **ALONE)
        assert done.returncode == 0, done.stdout


def test_unused_it_imports_nothing(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    ours = {name for name in sys.modules if name.lstrip('_').startswith('ranktrace')}\n"
        "    assert ours == {'ranktrace', 'ranktrace.pytest_plugin'}\n"
        "    assert not {'numpy', 'torch', 'h5py', 'rich', 'click'} & set(sys.modules)\n"
    )
    done = run(*PYTEST, cwd=tmp_path, **ALONE)
    assert done.returncode == 0, done.stdout
