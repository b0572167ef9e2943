"""When an installed package runs the loop, its line stands beside the user's."""

import json

import pytest

from ranktrace._analyzer.trace.opening import open_run
from tests.commands import ask, trace
from tests.sharing import all_bytes, unpacked

BACKWARD, CALL = "predict(model).backward()", "trainer.fit(*fresh())"


@pytest.fixture
def folder(ran):
    return ran("installed").folder


def places(locations):
    return [(at["file"].rpartition("/")[2], at["line"]) for at in locations]


def test_a_finding_has_both_lines_in_every_format(cli, folder, tmp_path):
    run = folder / "theirs"
    (finding,) = json.loads(cli("check", run, "--format", "json").out)["findings"]
    expected = [("trainer.py", 6), ("installed.py", 36), ("trainer.py", 7)]
    assert places(finding["locations"]) == expected
    cli("report", run, "-o", "report.html")
    texts = [
        cli("check", run).out,
        cli("show", run, "--step", 1).out,
        cli("report", run, "--format", "markdown").out,
        (tmp_path / "report.html").read_text(),
    ]
    for text in texts:
        assert (BACKWARD in text, CALL in text) == (True, True)
    compared = cli("diff", run, folder / "crashed").out
    assert ("site-packages/trainer.py:3" in compared, CALL in compared) == (True, True)


def test_an_exception_has_both_lines(cli, folder):
    shown = json.loads(cli("show", folder / "crashed", "--format", "json").out)
    assert places(shown["exception"]["locations"]) == [("trainer.py", 9), ("installed.py", 39)]


def test_a_loop_of_the_users_has_only_the_users_lines(folder):
    events = open_run(folder / "ours").rank(0).events
    assert {at.file.rpartition("/")[2] for event in events for at in event.stack} == {
        "installed.py"
    }


def test_a_default_pack_has_the_lines_without_their_text(cli, folder, tmp_path):
    cli("pack", folder / "theirs")
    packed = unpacked(tmp_path / "theirs.tar.gz")
    assert BACKWARD.encode() not in all_bytes(packed)
    assert "site-packages/trainer.py:6" in cli("check", packed).out


@pytest.mark.matrix
@pytest.mark.parametrize("body", ["torch.nn.Linear(4, 1)(torch.ones(3))", "raise KeyError('lr')"])
def test_a_console_script_that_crashes_before_its_loop(tmp_path, body):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/tool.py").write_text(f"import torch\ndef main():\n    {body}\n")
    (tmp_path / "train.py").write_text("from tool import main\nmain()\n")
    trace("record", "-o", "run", "train.py", cwd=tmp_path, PYTHONPATH="site-packages")
    expected = [("tool.py", 3), ("train.py", 2)]
    assert places(ask("show", "run", cwd=tmp_path)["exception"]["locations"]) == expected
    if "Linear" in body:
        replayed = ask("replay", "run", cwd=tmp_path)
        assert (replayed["exact"], places(replayed["fault"]["locations"])) == (True, expected)
