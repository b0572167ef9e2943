"""A verdict as JUnit XML: one test case for each rule, which fails on a warning or an error."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from ranktrace._analyzer.check.attempts import CheckedAttempt, sorted_by_attempt
from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.report.text.findings import finding_lines
from ranktrace._analyzer.trace.run import Run

_NOT_IN_XML = re.compile("[^\t\n\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_xml(checked: Sequence[CheckedAttempt]) -> str:
    """With a test suite for each attempt."""
    root = ElementTree.Element("testsuites")
    for run, verdict in sorted_by_attempt(checked):
        root.append(_suite(run, verdict, is_one_of_several=len(checked) > 1))
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "us-ascii", xml_declaration=True)
    return document.decode()


def _suite(run: Run, verdict: CheckResult, *, is_one_of_several: bool) -> ElementTree.Element:
    title, group = f"trace check {run.path}", "ranktrace"
    if is_one_of_several:  # CI servers take cases with equal class and name for one
        title, group = f"{title} --attempt {run.attempt}", f"ranktrace.attempt{run.attempt}"
    reasons = dict(verdict.skipped)
    names = sorted({*verdict.applied, *reasons})
    suite = ElementTree.Element("testsuite", name=_text(title))
    for name in names:
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=_text(name))
        findings = [finding for finding in verdict.findings if finding.rule == name]
        if alarms := [finding for finding in findings if finding.is_alarm]:
            facts = {"message": _text(alarms[0].message), "type": str(alarms[0].severity)}
            ElementTree.SubElement(case, "failure", facts).text = _described(run, findings)
        elif withheld := [each for each in verdict.withheld_alarms if each.rule == name]:
            error = ElementTree.SubElement(case, "error", message="withheld: the trace has a gap")
            error.text = _described(run, withheld)
        elif findings:
            ElementTree.SubElement(case, "system-out").text = _described(run, findings)
        elif name in reasons:
            ElementTree.SubElement(case, "skipped", message=_text(reasons[name]))
    if run.damage:
        case = ElementTree.SubElement(suite, "testcase", classname=group, name="whole trace")
        ElementTree.SubElement(case, "error", message=_text("; ".join(run.damage)))
    suite.set("errors", str(len(suite.findall("*/error"))))
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    return suite


def _described(run: Run, findings: list[Finding]) -> str:
    return _text("\n".join(line.plain for each in findings for line in finding_lines(run, each)))


def _text(text: str) -> str:
    return _NOT_IN_XML.sub("\N{REPLACEMENT CHARACTER}", text)
