"""docs/walkthrough.md, as its reader would type it."""

import re

import pytest

from tests.commands import ROOT, hit_gloo_exit_race, run

PAGE = (ROOT / "docs/walkthrough.md").read_text()
PARTS = dict(zip(["replicas", "nan"], re.split(r"^## A NaN", PAGE, flags=re.M), strict=True))
# Measured values, and the number of rules. Steps, ranks, lines and sizes must be as shown.
VARYING = re.compile(r"[\d,.]+(?=%| ms| rules)|\d+\.\d+")


def normal(text):
    return " ".join(VARYING.sub("N", text).split())


@pytest.mark.parametrize("part", [pytest.param("replicas", marks=pytest.mark.matrix), "nan"])
def test_its_commands_print_what_it_says(tmp_path, part):
    name, script = re.search(
        r"Save this as `(.*?)`.*?```python\n(.*?)```", PARTS[part], re.S
    ).groups()
    (tmp_path / name).write_text(script)
    typed = "".join(re.findall(r"```console\n(.*?)```", PARTS[part], re.S))
    commands = [each.split("\n", 1) for each in re.split(r"^\$ ", typed, flags=re.M)[1:]]
    assert len(commands) >= 4
    for command, shown in commands:
        done = run("bash", "-c", f"{command} 2>&1", cwd=tmp_path)
        if hit_gloo_exit_race(done.returncode, done.stdout):
            again = command.replace("trace record", "trace record --force")
            done = run("bash", "-c", f"{again} 2>&1", cwd=tmp_path)
        finds_fault = command in ("trace check", "trace diff")
        assert done.returncode == int(finds_fault), done.stdout
        pattern = ".*".join(re.escape(normal(piece)) for piece in shown.split("..."))
        assert re.fullmatch(pattern, normal(done.stdout)), f"$ {command}\n{done.stdout}"
    (page,) = tmp_path.glob("*.html")
    expected = {"replicas": "Beside the good run", "nan": "0 to 2.003, 1 zero"}[part]
    assert normal(expected) in normal(page.read_text())
