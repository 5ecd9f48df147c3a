"""A check as JUnit XML, which CI systems show as test results."""

from __future__ import annotations

import re
from collections import Counter
from xml.etree import ElementTree

from stallwatch.watchdog.model.report import Report
from stallwatch.watchdog.output.sections import attempt_line, fix_line

_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def render_junit(report: Report) -> bytes:
    counts = Counter(check.status for check in report.checks)
    totals = {"tests": len(report.checks), "failures": counts["fail"], "errors": 0, "skipped": counts["skip"]}
    totals_as_text = {name: str(count) for name, count in totals.items()}
    root = ElementTree.Element("testsuites", totals_as_text)
    seconds = f"{sum(check.seconds for check in report.checks):.1f}"
    suite = ElementTree.SubElement(root, "testsuite", totals_as_text, name="stallwatch check", time=seconds)
    for check in report.checks:
        detail = _text(check.detail)
        case = ElementTree.SubElement(
            suite, "testcase", classname="stallwatch.check", name=_text(check.title), time=f"{check.seconds:.1f}"
        )
        if check.status == "fail":
            fixes = [fix for finding in report.findings if finding.cause == check.cause for fix in finding.fixes]
            failure = ElementTree.SubElement(case, "failure", message=detail, type=check.cause or "check")
            failure.text = _text("\n".join([check.detail, *map(fix_line, fixes)]))
        elif check.status == "skip":
            ElementTree.SubElement(case, "skipped", message=detail)
        else:
            ElementTree.SubElement(case, "system-out").text = "Warning: " * (check.status == "warn") + detail
    if report.attempts:
        ElementTree.SubElement(suite, "system-out").text = _text("\n".join(map(attempt_line, report.attempts)))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _text(text: str) -> str:
    return _NOT_IN_XML.sub("?", text)
