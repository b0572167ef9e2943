"""`trace demo` from an installed package, outside the checkout."""

import site
import sys

import pytest

from tests.commands import ROOT, run

PIP = ["-m", "pip", "--disable-pip-version-check"]
ALONE = ["--no-deps", "--no-build-isolation", "--no-index"]


def install(folder, requirement, **variables):
    """Into a new environment that borrows this one's dependencies, but not its ranktrace."""
    assert run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder).returncode == 0
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    python = folder / "venv/bin/python"
    done = run(python, *PIP, "install", "-I", *ALONE, requirement, cwd=folder, **variables)
    assert done.returncode == 0, done.stderr
    return folder / "venv/bin/trace"


@pytest.fixture
def clone(tmp_path):
    """The working tree, committed."""
    files = run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).stdout.splitlines()
    (target := tmp_path / "clone").mkdir()
    present = [file for file in files if (ROOT / file).exists()]
    copied = run("cp", "--parents", "--no-dereference", "-t", target, *present, cwd=ROOT)
    assert copied.returncode == 0, copied.stderr
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "all"]):
        assert run("git", *words, cwd=target).returncode == 0
    return target


def demo(command, folder):
    done = run(command, "demo", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "error[ddp-wrapper-bypassed] step 0, ranks 0-1" in done.stdout
    assert "Step 0 replayed exactly on ranks 0-1." in done.stdout
    assert "ddp-wrapper-bypassed" in (folder / "traces/demo/report.html").read_text()
    return done


@pytest.mark.matrix
def test_demo_from_a_wheel(clone, tmp_path):
    built = run(sys.executable, "-m", "build", "--no-isolation", "-x", cwd=clone)
    assert built.returncode == 0, built.stderr
    (wheel,) = clone.glob("dist/*.whl")
    command = install(tmp_path, wheel)
    assert "without a C compiler" not in demo(command, tmp_path).stderr

    assert "with trace verify" in run(command, "rules", "reads-own-target", cwd=tmp_path).stdout

    (tmp_path / "replay.py").touch()
    (tmp_path / "test_it.py").write_text(
        "import ranktrace, replay\n"
        "def test_it(training_trace):\n"
        "    assert ranktrace.check('traces/demo').findings\n"
    )
    done = run(command.with_name("python"), "-m", "pytest", "test_it.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout


@pytest.mark.matrix
def test_demo_from_a_git_url_without_a_compiler(clone, tmp_path):
    command = install(tmp_path, f"git+{clone.as_uri()}", CC="/no/compiler")
    assert "installed without a C compiler" in demo(command, tmp_path).stderr
