"""Importing torch dominates a test, so each recording is made once and shared by all workers."""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import settings

from ranktrace._analyzer.check.engine import check
from ranktrace._cli.main import main
from tests.commands import PROGRAMS, despite_gloo_exit_race, python_on, run, trace
from tests.corpus.cases import Case
from tests.fabricate import fabricate
from tests.forking import Forker

pytest.register_assert_rewrite(
    "tests.corpus.quick", "tests.replay.experiments.judging", "tests.tracer.fingerprint.support"
)
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """Where recordings are kept. With TEST_RECORDINGS, several calls of pytest share them."""
    if "TEST_RECORDINGS" in os.environ:
        return Path(os.environ["TEST_RECORDINGS"])
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(shared_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(shared_folder / "state"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _as_outside_kubernetes():
    """In a pod, a command that is run again after it has failed counts as a restart."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _signals_as_in_a_terminal():
    """Under `nohup` or `&` they are ignored, which children inherit. A handler they do not."""
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def once(folder, work):
    """The outcome of `work(folder)`, from whichever worker got there first. A failure stays too."""
    outcome = folder.with_name(f"{folder.name}.json")

    def work_in_empty_folder():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return work(folder)

    with FileLock(f"{folder}.lock"):
        if not outcome.exists():
            done = despite_gloo_exit_race(work_in_empty_folder)
            facts = {"returncode": done.returncode, "stdout": done.stdout, "stderr": done.stderr}
            outcome.write_text(json.dumps(facts))
    return SimpleNamespace(folder=folder, **json.loads(outcome.read_text()))


def short_hash(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


@pytest.fixture(scope="session")
def recorded(shared_folder):
    """Record a script as `train.py`, into `run` beside it. Tests must not change that folder."""

    def record(script, *arguments, ranks=1, options=(), fails=False):
        def work(folder):
            shutil.copy(script, folder / "train.py")
            launch = [*options, *(["-n", ranks] if ranks > 1 else []), "train.py", *arguments]
            return trace("record", "-o", "run", *launch, cwd=folder)

        key = short_hash(str(script), arguments, ranks, options)
        done = once(shared_folder / f"{script.stem}-{key}", work)
        assert (done.returncode != 0) == fails, done.stderr
        done.run = done.folder / "run"
        return done

    return record


@pytest.fixture(scope="session")
def recorded_case(recorded):
    """Record a script of the corpus."""

    def record(name, *arguments, options=()):
        case = Case.named(name)
        fails = "ends" in case.facts and "--fixed" not in arguments
        ranks = case.facts["ranks"]
        return recorded(case.path, *arguments, ranks=ranks, options=options, fails=fails)

    return record


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Call `trace` inside this process, from an empty folder: for commands that start nothing."""
    monkeypatch.chdir(tmp_path)

    def call(*words):
        monkeypatch.setattr("sys.argv", ["trace", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ending.value.code or 0, out=out, err=err)

    return call


@pytest.fixture
def make_run(tmp_path):
    """Fabricate a run. Each call gets a folder of its own."""
    folders = (tmp_path / f"made{number}" for number in itertools.count())
    return lambda program, ranks=1, **options: fabricate(next(folders), program, ranks, **options)


@pytest.fixture
def findings(make_run):
    """All that the rules find in a fabricated run."""
    return lambda program, ranks=1, **options: check(make_run(program, ranks, **options)).findings


@pytest.fixture(scope="session")
def forker():
    with contextlib.closing(Forker()) as forker:
        yield forker


@pytest.fixture(scope="session")
def ran(shared_folder, forker):
    """Run a program of tests/programs once, without `trace record`, in a folder of its own."""

    def run_once(name, *arguments, ranks=1, by_torchrun=False):
        words = [PROGRAMS / f"{name}.py", *arguments]

        def work(folder):
            if by_torchrun:
                return run(*python_on(ranks), *words, cwd=folder)
            return forker.run(*words, cwd=folder, ranks=ranks)

        done = once(
            shared_folder / f"{name.replace('/', '-')}-{short_hash(arguments, ranks)}", work
        )
        assert done.returncode == 0, done.stderr
        return done

    return run_once
