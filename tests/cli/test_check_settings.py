"""Settings, comments, own rules and JUnit."""

import json
import re
from xml.etree import ElementTree

import pytest

from tests.commands import ROOT
from tests.fabricate import SOURCE, bypassed, fabricate, healthy

BYPASS = "ddp-wrapper-bypassed"


@pytest.fixture
def check(cli, tmp_path):
    """Check a run, by default the bypass, under some settings."""

    def call(settings="", *options, program=bypassed, file="trace.toml", source=SOURCE):
        if not (tmp_path / "run").exists():
            fabricate(tmp_path, program, 2, source=source)
        data = settings if isinstance(settings, bytes) else settings.encode()
        (tmp_path / file).write_bytes(data)
        result = cli("check", "run", "--format", "json", *options)
        if result.status == 2:
            return result.err
        result.answer = json.loads(result.out)
        result.found = [(each["rule"], each["severity"]) for each in result.answer["findings"]]
        return result

    return call


def example(language):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/check.md").read_text(), re.S)
    return max(blocks, key=len)


def test_ignoring_by_rule_or_category_is_counted(check):
    for name in (BYPASS, "sync"):
        result = check(f'ignore = ["{name}"]')
        assert (result.status, result.found, result.answer["ignored"]) == (0, [], 1)


def test_selecting(check):
    assert check(f'select = ["{BYPASS}"]').answer["applied"] == [BYPASS]
    assert check('select = ["schedule"]').found == []


def test_regrading_decides_the_exit_status(check):
    result = check(f'[severity]\n{BYPASS} = "info"')
    assert (result.status, result.found) == (0, [(BYPASS, "info")])


@pytest.mark.parametrize(("pattern", "count"), [("*.weight", 0), ("first.*", 1)])
def test_an_override_needs_all_of_a_findings_tensors(check, pattern, count):
    assert len(check(f'[[overrides]]\ntensors = ["{pattern}"]\nignore = ["sync"]').found) == count


def test_pyproject(check):
    assert check('[project\nname = "x"', file="pyproject.toml").status == 1
    assert check('[tool.trace]\nignore = ["sync"]', file="pyproject.toml").status == 0


def test_a_byte_order_mark_and_crlf_make_no_difference(check):
    assert check(b'\xef\xbb\xbfignore = [\r\n  "sync",\r\n]\r\n').found == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("ignroe = []", "there is no key 'ignroe'; did you mean 'ignore'?"),
        ('ignore = ["ddp-wraper-bypassed"]', f"did you mean '{BYPASS}'?"),
        ('[severity]\nsync = "warn"', "no severity 'warn'; did you mean 'warning'?"),
        ("[expect]\nmicro_batches = 2", "did you mean 'micro-batches'?"),
        ('[expect]\nmicro-batches = "2"', "must be a whole number"),
        ("ignore = 3", "'ignore' must be a list"),
        ("[overrides]\ntensors = []", "as [[overrides]]"),
        ("ignore = [", "is not valid TOML"),
        (b"\x89PNG\r\n\x1a\n", "is not valid TOML"),
    ],
)
def test_mistakes_get_one_line_with_the_nearest_valid_word(check, settings, message):
    said = check(settings)
    assert message in said
    assert "trace.toml" in said
    assert said.count("\n") == 1


def test_expectations_that_hold_and_that_do_not(check):
    def program(rank):
        rank.weights["still.weight"] = rank.weights["first.weight"]
        rank.declare()
        for number in range(3):
            rank.forward(number)
            rank.backward(0)
            del rank.gradients["still.weight"]
            rank.update()

    def unmet(line):
        findings = check(f'select = ["loss"]\n[expect]\n{line}', program=program).answer["findings"]
        return [(each["rule"], each["step"], each["tensors"]) for each in findings]

    assert unmet('frozen = ["still.*"]\nreplicated = ["still.*"]\nmicro-batches = 1') == []
    assert unmet('frozen = ["s*"]') == [("expected-frozen", 0, ["second.weight"])]
    assert unmet('replicated = ["first.*"]') == [("expected-replicated", 0, ["first.weight"])]
    assert unmet("micro-batches = 2") == [("expected-micro-batches", 0, [])]
    skipped = check('[expect]\nfrozen = ["stil.*"]').answer["skipped"]
    assert {"rule": "expected-frozen", "reason": "no parameter's name fits 'stil.*'"} in skipped


def test_the_manuals_settings_are_valid(check):
    assert (BYPASS, "error") in check(example("toml")).found


@pytest.mark.parametrize(
    ("comment", "count"),
    [
        (f"# trace: ignore[non-finite, {BYPASS}]", 0),
        ("# trace: ignore", 0),
        ("# trace: ignore[data]", 1),
    ],
)
def test_a_comment_silences_its_line(check, comment, count):
    assert len(check(source=SOURCE.replace("_10()", f"_10()  {comment}")).found) == count


def test_a_comment_can_be_added_after_the_recording(check, monkeypatch):
    edited = ["import os", f"    statement_10()  # trace: ignore[{BYPASS}]"]
    monkeypatch.setattr("ranktrace._analyzer.trace.run.Run.current_lines", lambda run, file: edited)
    assert check().found == []


def test_the_manuals_own_rule(check, tmp_path):
    (tmp_path / "ours.py").write_text(example("python"))
    (finding,) = check("", "--rules", "ours.py", program=healthy).answer["findings"]
    assert (finding["rule"], finding["ranks"]) == ("update-not-clipped", [0, 1])
    assert finding["locations"] == [{"file": "train.py", "line": 12}]
    assert check('ignore = ["update-not-clipped"]', "--rules", "ours.py").found == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (example("python").replace("rank.steps", "rank.stops"), "ours.py:8: AttributeError"),
        (example("python").replace("update-not-clipped", BYPASS), "already"),
        ("def check(run:", "SyntaxError"),
        ("", "defines no rule"),
    ],
)
def test_a_broken_file_of_rules(check, tmp_path, text, message):
    (tmp_path / "ours.py").write_text(text)
    assert message in check("", "--rules", "ours.py")


def test_junit_has_a_case_for_each_rule_and_keeps_text_as_text(cli, tmp_path):
    fabricate(tmp_path, bypassed, 2, source="if a < b: print('</failure>\x1b é')\n" * 20)
    result = cli("check", "run", "--format", "junit")
    (suite,) = ElementTree.fromstring(result.out)
    assert (result.status, suite.get("failures"), suite.get("tests")) == (1, "1", str(len(suite)))
    assert "print('</failure>\ufffd é')" in suite.find(f"*[@name='{BYPASS}']/failure").text
    assert "scheduler" in suite.find("*[@name='scheduler-too-fast']/skipped").get("message")


def test_a_rule_without_its_evidence_names_the_flag(check):
    reasons = {each["rule"]: each["reason"] for each in check().answer["skipped"]}
    assert "--level module" in reasons["dead-units"]
