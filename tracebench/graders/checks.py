"""The built-in checks of a scenario: validators, expectations, end state and injected context."""

import posixpath
import shlex
from collections.abc import Iterator, Sequence
from hashlib import sha256

from tracebench.graders.grade import Check
from tracebench.graders.junit import evaluate_reports
from tracebench.graders.patch import Patch
from tracebench.graders.replay import Replay
from tracebench.log.processes import Process
from tracebench.parsers.metrics import count_injected_bytes
from tracebench.suite.patterns import search_pattern
from tracebench.suite.scenario import Validator

_EXCERPT_CONTEXT_LENGTH = 30
_MAX_MATCH_LENGTH = 200
_MAX_OUTPUT_TAIL_LENGTH = 400

# The evidence of a check whose result is unknown.
NO_ANSWER = "the run has no final answer"
NO_PATCH = "the run has no patch"
NO_TOOL_CALLS = "the run's list of tool calls is incomplete"
NO_FILE = "the file's end state was not recorded; `grade --revalidate` rebuilds it"
_NO_STATE = "the arm's `state` command failed or never ran"


def check_validators(run: Replay) -> Iterator[Check]:
    """Yield one check per validator: whether it passed during the run, or in the latest revalidation."""
    for validator in run.scenario.validators:
        process = find_validator_process(run, validator)
        passed, evidence = evaluate_validator_process(validator, process)
        program = posixpath.normpath(validator.command[0].removeprefix("{workspace}/"))
        if process and process.exit.error and run.patch and run.patch.touches_path(program):
            passed, evidence = False, f"{evidence}, after the agent changed {program}"
        yield Check(f"validator:{validator.name}", passed, f"{shlex.join(validator.command)}: {evidence}")


def find_validator_process(run: Replay, validator: Validator) -> Process | None:
    """Return the latest process with the command and `junit` of `validator` and the current hidden files, or None.

    A process with the same name is preferred but not required, since an edit may rename the validator.
    """
    candidates = [
        process
        for process in run.get_commands("validator")
        if (process.start.command, process.start.junit) == (validator.command, validator.junit)
        and process.start.hidden_digest == run.hidden_digest
    ]
    if not candidates:
        return None
    same_name = [process for process in candidates if process.start.name == validator.name]
    return (same_name or candidates)[-1]


def evaluate_validator_process(validator: Validator, process: Process | None) -> tuple[bool | None, str]:
    """Return whether `process` satisfies `validator`, or None if that is unknown, and the evidence."""
    if process is None:
        return None, "no result for this command and these hidden files; `grade --revalidate` runs it"
    passed, evidence = _evaluate_exit(process)
    is_exit_ignored = validator.ignore_exit_code and passed is False and not process.exit.timed_out
    if (passed or is_exit_ignored) and validator.junit:
        reports = [event.data for event in process.traffic if event.kind == "junit"]
        passed, report_evidence = evaluate_reports(reports, validator.required_tests)
        status, separator, output = evidence.partition("\n")
        evidence = f"{status}; {report_evidence}{separator}{output}"
    if process.start.shadowing_paths:
        evidence += f"\nIt ran without these shadowing files: {', '.join(process.start.shadowing_paths)}"
    return passed, evidence


def _evaluate_exit(process: Process) -> tuple[bool | None, str]:
    failure = process.exit.describe()
    if failure is None:
        return (True, "exit 0") if process.exit.exit_code == 0 else (None, "no exit was recorded")
    if process.exit.error:
        return None, failure
    if process.exit.timed_out:
        return False, failure
    output = process.get_text("stdout") + process.get_text("stderr")
    if len(output) > _MAX_OUTPUT_TAIL_LENGTH:
        output = "…" + output[-_MAX_OUTPUT_TAIL_LENGTH:]
    return False, f"{failure}\n{output}".strip()


def sum_validator_ms(run: Replay) -> float | None:
    """Return the total duration of the validators, or None if there are none or any duration is unknown."""
    durations = []
    for validator in run.scenario.validators:
        process = find_validator_process(run, validator)
        if process is None or process.exit.duration_ms is None:
            return None
        durations.append(process.exit.duration_ms)
    return sum(durations) if durations else None


def check_changed_files(run: Replay) -> Iterator[Check]:
    """Yield the checks of which paths `run.patch` changes. `ignore_changes` never hides a path in the scenario."""
    expectations = run.scenario.expectations
    for path in expectations.expected_changed_files:
        yield _check_path_changed(f"changed:{path}", run.patch, path, expected=True)
    for path in expectations.forbidden_changed_files:
        yield _check_path_changed(f"untouched:{path}", run.patch, path, expected=False)
    if not expectations.exact_changed_files:
        return
    if run.patch is None:
        yield Check("exact_changed_files", None, NO_PATCH)
        return
    changed_paths = set(run.patch.exclude_paths(run.arm.ignore_changes).files)
    extra_paths = sorted(changed_paths.difference(expectations.expected_changed_files))
    yield Check("exact_changed_files", not extra_paths, f"also changed: {', '.join(extra_paths) or 'nothing'}")


def _check_path_changed(name: str, patch: Patch | None, path: str, *, expected: bool) -> Check:
    if patch is None:
        return Check(name, None, NO_PATCH)
    if patch.touches_path(path):
        return Check(name, expected, f"the patch changes {path}")
    return Check(name, not expected, f"the patch does not change {path}")


def check_diff_patterns(run: Replay) -> Iterator[Check]:
    """Yield one check per diff pattern. Headers, context lines and removed lines are searched too."""
    required = run.scenario.expectations.required_diff_patterns
    forbidden = run.scenario.expectations.forbidden_diff_patterns
    texts = None if run.patch is None else [run.patch.exclude_paths(run.arm.ignore_changes).text]
    yield from _check_patterns("required_diff", required, texts, "m", NO_PATCH)
    yield from _check_patterns("forbidden_diff", forbidden, texts, "m", NO_PATCH, expected=False)


def check_result_patterns(run: Replay) -> Iterator[Check]:
    """Yield one check per pattern that `run.answer` must match."""
    patterns = run.scenario.expectations.required_result_patterns
    texts = None if run.answer is None else [run.answer]
    return _check_patterns("required_result", patterns, texts, "im", NO_ANSWER)


def check_required_commands(run: Replay) -> Iterator[Check]:
    """Yield one check per command that the continuation must run, with any exit code. Refused calls do not count."""
    patterns = run.scenario.expectations.required_commands
    if not patterns:
        return
    trajectory = run.continuation
    commands = None
    if trajectory is not None and trajectory.tool_calls is not None and not run.typed:
        commands = [call.target or "" for call in trajectory.tool_calls if call.kind == "shell" and not call.refused]
    has_unlisted_calls = trajectory is not None and trajectory.unlisted_tool_calls > 0
    for check in _check_patterns("required_command", patterns, commands, "i", NO_TOOL_CALLS):
        if has_unlisted_calls and not check.passed:
            yield Check(check.name, None, NO_TOOL_CALLS)
        else:
            yield check


def _check_patterns(
    prefix: str,
    patterns: Sequence[str],
    texts: Sequence[str] | None,
    flags: str,
    unknown_evidence: str,
    *,
    expected: bool = True,
) -> Iterator[Check]:
    """Yield one check per regular expression in `patterns`. `unknown_evidence` says why `texts` is None."""
    for index, pattern in enumerate(patterns, 1):
        # Check names are published and a pattern can reveal the answer, so the name uses the index.
        name = f"{prefix}:{index}"
        if texts is None:
            yield Check(name, None, unknown_evidence)
        elif match := next(filter(None, (search_pattern(pattern, text, flags) for text in texts)), None):
            yield Check(name, expected, f"/{pattern}/ matches {format_excerpt(match.string, *match.span())}")
        else:
            yield Check(name, not expected, f"/{pattern}/ matches nothing")


def check_files(run: Replay) -> Iterator[Check]:
    """Yield the checks of each file's existence and final content. A file that does not exist counts as empty."""
    for file in run.scenario.files:
        name = f"file:{file.path}"
        if file.path in run.files:
            content = run.files[file.path]
            exists = content is not None
            text = (content or b"").decode(errors="replace")
            yield Check(name, exists == file.exists, "it exists" if exists else "it does not exist")
        else:
            text = None
            yield Check(name, None, NO_FILE)
        yield from _check_literals(name, text, file.contains, file.not_contains, NO_FILE)


def check_expected_state(run: Replay) -> Iterator[Check]:
    """Yield the checks of the output of the arm's `state` command against the scenario's `expected_state`."""
    expected = run.scenario.expected_state
    if expected is None or not run.arm.state:
        return
    output = _get_state_output(run)
    text = None if output is None else output.decode(errors="replace")
    yield from _check_literals("state", text, expected.contains, expected.not_contains, _NO_STATE)
    if not expected.digest:
        return
    if digest := compute_state_digest(run):
        yield Check("state:digest", digest == expected.digest.strip().lower().removeprefix("sha256:"), digest)
    else:
        yield Check("state:digest", None, _NO_STATE)


def compute_state_digest(run: Replay) -> str | None:
    """Return the SHA-256 digest of the `state` command's stdout, or None if it failed or never ran."""
    output = _get_state_output(run)
    return None if output is None else sha256(output).hexdigest()


def _get_state_output(run: Replay) -> bytes | None:
    processes = run.get_commands("state")
    if not processes or processes[-1].exit.exit_code != 0:
        return None
    return b"".join(event.data for event in processes[-1].traffic if event.kind == "stdout")


def _check_literals(
    prefix: str, text: str | None, contains: Sequence[str], not_contains: Sequence[str], unknown_evidence: str
) -> Iterator[Check]:
    """Yield one case-sensitive substring check of `text` per literal. `unknown_evidence` says why `text` is None."""
    for key, literals, expected in (("contains", contains, True), ("not_contains", not_contains, False)):
        for index, literal in enumerate(literals, 1):
            name = f"{prefix}:{key}:{index}"
            if text is None:
                yield Check(name, None, unknown_evidence)
            elif (start := text.find(literal)) >= 0:
                yield Check(name, expected, format_excerpt(text, start, start + len(literal)))
            else:
                yield Check(name, not expected, f'"{literal}" was not found')


def check_injected_context(run: Replay) -> Iterator[Check]:
    """Yield the check of the continuation against `max_injected_context_bytes`, which a negative control sets low.

    The setup phase is exempt, since an add-on may recall that phase's earlier turns.
    """
    limit = run.scenario.limits.max_injected_context_bytes
    if limit is None or _is_context_limit_unenforced(run):
        return
    name = "negative_control" if run.scenario.negative_control else "injected_context"
    byte_count = count_injected_bytes(run.continuation) if run.continuation else None
    if byte_count is None:
        yield Check(name, None, "injected context was not recorded")
    else:
        yield Check(name, byte_count <= limit, f"{byte_count:,} bytes injected; the limit is {limit:,}")


def iter_skipped_check_warnings(run: Replay) -> Iterator[str]:
    if run.scenario.expected_state is not None and not run.arm.state:
        yield "The checks of `expected_state` are skipped: the arm has no `state` command."
    if run.scenario.limits.max_injected_context_bytes is not None and _is_context_limit_unenforced(run):
        yield "The limit on injected context is unenforced: the capture does not show what was injected."


def _is_context_limit_unenforced(run: Replay) -> bool:
    """Return whether `run` is an import with unknown injections, for which the limit is skipped like any other.

    A negative control has no other check, so its limit is never skipped.
    """
    has_injection_data = run.continuation is not None and run.continuation.injections is not None
    return run.wiring is None and not has_injection_data and not run.scenario.negative_control


def format_excerpt(text: str, start: int, end: int) -> str:
    """Return `text[start:end]` between « and », with some context on each side, as one line."""
    context_start = max(start - _EXCERPT_CONTEXT_LENGTH, 0)
    context_end = end + _EXCERPT_CONTEXT_LENGTH
    match = text[start:end]
    if len(match) > _MAX_MATCH_LENGTH:
        match = match[:_MAX_MATCH_LENGTH] + "…"
    prefix = "…" if context_start > 0 else ""
    suffix = "…" if context_end < len(text) else ""
    return " ".join(f"{prefix}{text[context_start:start]}«{match}»{text[end:context_end]}{suffix}".split())
