"""Render a report as JUnit XML: one suite per arm with one case per run, and one suite for the gates."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tracebench.compare.result import ArmResult, Report, RunResult
from tracebench.report.blocks import format_difference, format_title
from tracebench.text import format_one_line

_TAGS_BY_COUNT_ATTRIBUTE = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(report: Report) -> str:
    root = Element("testsuites", name=_sanitize_text(format_title(report)))
    for arm in report.arms:
        _add_arm_suite(root, arm, report)
    if report.gates:
        suite = _add_element(root, "testsuite", name="gates")
        for gate in report.gates:
            case = _add_element(suite, "testcase", classname="gates", name=gate.gate)
            if gate.status != "passed":
                tag = "failure" if gate.status == "failed" else "error"
                _add_element(case, tag, type=gate.status, message=gate.detail)
    for element in (root, *root):
        for attribute, tag in _TAGS_BY_COUNT_ATTRIBUTE.items():
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _sanitize_text(text: str) -> str:
    """Return `text` on one line, with U+FFFE and U+FFFF escaped: XML cannot represent them."""
    return format_one_line(text).replace("\ufffe", "\\ufffe").replace("\uffff", "\\uffff")


def _add_element(parent: Element, tag: str, **attributes: str) -> Element:
    return SubElement(parent, tag, {name: _sanitize_text(value) for name, value in attributes.items()})


def _add_arm_suite(root: Element, arm: ArmResult, report: Report) -> None:
    properties = {
        "answer": report.answer,
        "validity": report.validity.verdict,
        "batch": arm.batch,
        "tier": arm.tier,
        "log_digest": report.log_digest or "unknown",
    }
    for comparison in report.comparisons:
        if comparison.arm == arm.name and comparison.headline:
            difference = format_difference(comparison) or "unknown"
            verdict = comparison.verdict or f"no verdict ({comparison.reason})"
            properties[comparison.metric] = f"{difference} against {comparison.baseline}: {verdict}"

    suite = _add_element(root, "testsuite", name=arm.name)
    container = _add_element(suite, "properties")
    for name, value in properties.items():
        _add_element(container, "property", name=name, value=value)
    for cell in report.cells:
        if cell.arm != arm.name:
            continue
        for run in cell.runs:
            if run.standing != "replaced":
                _add_run_case(suite, arm.name, cell.scenario, run)


def _add_run_case(suite: Element, arm: str, scenario: str, run: RunResult) -> None:
    case = _add_element(suite, "testcase", classname=arm, name=f"{scenario} #{run.repetition}")
    if (duration_ms := run.values["duration_ms"]) is not None:
        case.set("time", f"{duration_ms / 1000:.3f}")
    if run.outcome != "pass":
        tag = "error" if run.standing == "left_out" else "failure"
        element = _add_element(case, tag, type=run.invalid_reason or "fail", message=run.explanation)
        element.text = "\n".join(map(_sanitize_text, (*run.failed_checks, f"tracebench show {run.run}")))
