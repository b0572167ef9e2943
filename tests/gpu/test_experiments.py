"""The experiments' single-process programs on a GPU, and those that only a GPU can run."""

import pytest

from tests.analyzer.rules.marked import programs
from tests.commands import PROGRAMS
from tests.experimenting import has_compiled_code
from tests.gpu.porting import for_gpu
from tests.replay.experiments import judging

FOLDERS = ("gpu_experiments", "experiments")


def marked(mark):
    for folder in FOLDERS:
        for program in programs(folder, mark):
            if program.ranks == 1 and "frameworks" not in program.file:
                yield pytest.param(program, id=f"{program.file}-{program.name}")


@pytest.fixture(scope="module")
def ported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ported")
    for name in FOLDERS:
        for path in (PROGRAMS / name).glob("*.py"):
            (folder / path.name).write_text(for_gpu(path.read_text()))
    return folder


@pytest.fixture
def verdict(ported, forker, tmp_path, program):
    def run(*flags):
        words = [ported / f"{program.file}.py", program.name, "--unforked", *flags]
        done = forker.run(*words, cwd=tmp_path)
        assert done.returncode == 0, done.stderr

    run()
    if has_compiled_code(tmp_path / program.name):
        run("--eager")
    return judging.verdict_on(program, tmp_path)


@pytest.mark.parametrize("program", list(marked("correct")))
def test_a_correct_look_alike_is_silent(verdict, program):
    judging.assert_silent(verdict, program)


@pytest.mark.parametrize("program", list(marked("faulty")))
def test_a_fault_gives_one_finding_at_its_line(verdict, program):
    judging.assert_one_finding_at_its_line(verdict, program)
