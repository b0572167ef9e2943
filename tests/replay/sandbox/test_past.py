"""Hidden and replaced files, which only the command sees so."""

import os

import pytest

on_each = pytest.mark.parametrize(
    "machine", ["overlay", "nobody", "read-only", "landlock"], indirect=True
)

LIST_AND_REMAKE = """
import os
print(sorted(os.listdir()), os.listdir("checkpoint-1/shards"))
os.mkdir("checkpoint-2")
print(os.listdir("checkpoint-2"))
"""
OLD_SCRIPT = """
import multiprocessing, sys, helper
if __name__ == "__main__":
    print("old", helper.AGE, sys.argv, flush=True)
    child = multiprocessing.get_context("spawn").Process(target=helper.speak)
    child.start()
    child.join()
"""
HELPER = "AGE = '{}'\ndef speak():\n    print(AGE)\n"


@on_each
def test_hidden_paths_are_absent_and_can_be_made_again(machine):
    results = machine.make_folder("results")
    (results / "kept").touch()
    names = ("checkpoint-2", "checkpoint-1/shards/0.bin", "last.pt", "latest")
    hidden = [*(machine.project / name for name in names), results / "kept", results]
    before = machine.state(machine.project)

    output = machine.output(
        machine.python, "-c", LIST_AND_REMAKE, hidden=hidden, writable=[results]
    )
    assert output == "['checkpoint-1', 'config.json', 'data', 'metrics.db', 'train.log'] []\n[]\n"
    assert machine.state(machine.project) == before
    assert (results / "kept").exists()


@on_each
def test_python_runs_the_replaced_text_of_a_script_and_its_modules(machine):
    script, helper = machine.project / "train.py", machine.project / "helper.py"
    script.write_text("print('new')")
    helper.write_text(HELPER.format("new"))
    machine.give_to_user(machine.project)
    before = machine.state(machine.project)

    replaced = {str(script): OLD_SCRIPT, str(helper): HELPER.format("old")}
    output = machine.output(machine.python, "train.py", "-x", replaced=replaced)
    assert output == "old old ['train.py', '-x']\nold\n"
    assert machine.state(machine.project) == before


@on_each
def test_a_device_is_never_replaced_since_that_write_would_be_real(machine):
    controller, terminal = os.openpty()
    with open(controller, "rb", buffering=0) as screen, open(terminal, "wb", buffering=0) as own:
        os.chmod(terminal, 0o666)
        machine.output("true", replaced={os.ttyname(terminal): "from a trace"})
        own.write(b"untouched")
        assert screen.read(9) == b"untouched"
