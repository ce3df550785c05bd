"""The result of one preflight or lint check."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    status: Literal["ok", "warning", "failed"]
    subject: str
    """An arm name, a scenario id or "bench"."""
    message: str


def create_finding(subject: str, description: str, error: str | None) -> Finding:
    """Return the finding for the check `description`: "failed" if there is an `error`, else "ok"."""
    if error:
        return Finding("failed", subject, f"{description}: {error}")
    return Finding("ok", subject, description)


def group_warnings(findings: Iterable[Finding]) -> list[Finding]:
    """Return one warning for each distinct message of the warnings in `findings`, with all of its subjects."""
    subjects_by_message: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for finding in findings:
        if finding.status == "warning":
            subjects_by_message[finding.message][finding.subject] = None
    return [Finding("warning", ", ".join(subjects), message) for message, subjects in subjects_by_message.items()]
