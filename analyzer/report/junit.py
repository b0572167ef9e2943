"""Renders a check as JUnit XML for CI servers.

Each attempt is a test suite, and each rule a test case that fails on a warning or an error.
"""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from ranktrace._analyzer.check.attempts import CheckedAttempt, sorted_by_attempt
from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.report.text.findings import finding_lines
from ranktrace._analyzer.trace.run import Run

_NOT_ALLOWED_IN_XML = re.compile("[^\t\n\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_xml(
    attempts: Sequence[CheckedAttempt], command: str = "check", failure: str | None = None
) -> str:
    """Return the XML document for the checks of a run's attempts.

    `failure` says why `trace verify` could not run the job, or replay its default attempt.
    """
    root = ElementTree.Element("testsuites")
    for run, result in sorted_by_attempt(attempts):
        own_failure = failure if run is attempts[0].run else None
        suite = _test_suite(run, result, command, own_failure, is_one_of_several=len(attempts) > 1)
        root.append(suite)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "us-ascii", xml_declaration=True)
    return document.decode()


def _test_suite(
    run: Run, result: CheckResult, command: str, failure: str | None, *, is_one_of_several: bool
) -> ElementTree.Element:
    title = f"trace {command} {run.path}"
    class_name = "ranktrace"
    if is_one_of_several:  # CI servers merge cases whose class and name are equal
        title += f" --attempt {run.attempt}"
        class_name += f".attempt{run.attempt}"

    suite = ElementTree.Element("testsuite", name=_xml_text(title))
    skip_reasons = dict(result.skipped)
    for rule in sorted({*result.applied, *skip_reasons}):
        case = ElementTree.SubElement(suite, "testcase", classname=class_name, name=_xml_text(rule))
        _add_outcome(case, run, result, rule, skip_reasons.get(rule))
    if run.damage:
        case = ElementTree.SubElement(suite, "testcase", classname=class_name, name="whole trace")
        ElementTree.SubElement(case, "error", message=_xml_text("; ".join(run.damage)))
    if failure:
        case = ElementTree.SubElement(suite, "testcase", classname=class_name, name="replay")
        ElementTree.SubElement(case, "error", message=_xml_text(failure))

    suite.set("errors", str(len(suite.findall("*/error"))))
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    return suite


def _add_outcome(
    case: ElementTree.Element, run: Run, result: CheckResult, rule: str, skip_reason: str | None
) -> None:
    """Add the element that says how one rule fared. A rule that passed quietly gets none."""
    findings = [finding for finding in result.findings if finding.rule == rule]
    alarms = [finding for finding in findings if finding.is_alarm]
    withheld = [finding for finding in result.withheld_alarms if finding.rule == rule]
    if alarms:
        attributes = {"message": _xml_text(alarms[0].message), "type": str(alarms[0].severity)}
        ElementTree.SubElement(case, "failure", attributes).text = _findings_text(run, findings)
    elif withheld:
        error = ElementTree.SubElement(case, "error", message="withheld: the trace has a gap")
        error.text = _findings_text(run, withheld)
    elif findings:
        ElementTree.SubElement(case, "system-out").text = _findings_text(run, findings)
    elif skip_reason is not None:
        ElementTree.SubElement(case, "skipped", message=_xml_text(skip_reason))


def _findings_text(run: Run, findings: list[Finding]) -> str:
    lines: list[str] = []
    for finding in findings:
        lines += [line.plain for line in finding_lines(run, finding)]
    return _xml_text("\n".join(lines))


def _xml_text(text: str) -> str:
    return _NOT_ALLOWED_IN_XML.sub("\N{REPLACEMENT CHARACTER}", text)
