"""Recording a batch from the command line: plan summary, preflight, progress on stderr and signal handling."""

import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.text import Text

from tracebench.batch.attempts import Attempt
from tracebench.batch.budget import format_amount
from tracebench.batch.plan import Batch
from tracebench.batch.scheduler import BatchResult, open_executor, record_batch
from tracebench.check.finding import Finding
from tracebench.cli.output import print_stderr
from tracebench.log.records import PlannedRun
from tracebench.log.store import Store
from tracebench.text import format_count, format_one_line

_OUTCOME_COLORS = {"pass": "green", "fail": "red", "invalid": "yellow"}


class _LineReporter:
    """Prints one line per finished run."""

    def __init__(self, total_count: int) -> None:
        self.total_count = total_count
        self.finished_count = 0

    def on_run_start(self, run: PlannedRun) -> None:
        pass

    def on_run_end(self, attempt: Attempt, will_retry: bool) -> None:
        self._count_attempt(will_retry)
        with suppress(OSError):  # A closed stderr must not abort runs that are already paid for.
            print_stderr(self._format_attempt(attempt))

    def _count_attempt(self, will_retry: bool) -> None:
        self.finished_count += 1
        if will_retry:
            self.total_count += 1

    def _format_attempt(self, attempt: Attempt) -> str:
        grade = attempt.grade
        counter = f"[{self.finished_count:>{len(str(self.total_count))}}/{self.total_count}]"
        line = f"{counter} {grade.outcome.upper()} {_format_run(attempt.run)} run={grade.run[:8]}"
        if grade.invalid_reason:
            line += f" ({grade.invalid_reason})"
        if grade.outcome != "pass":
            line += f": {attempt.explanation}"
        return format_one_line(line, 400)


class _TerminalReporter(_LineReporter):
    """Also displays a progress bar and the active runs."""

    def __init__(self, total_count: int, display: Progress) -> None:
        super().__init__(total_count)
        self._display = display
        self._batch_task = display.add_task(f"0/{total_count} runs", total=total_count)
        self._run_tasks: dict[PlannedRun, TaskID] = {}

    def on_run_start(self, run: PlannedRun) -> None:
        self._run_tasks[run] = self._display.add_task(format_one_line(_format_run(run), 70), total=None)

    def on_run_end(self, attempt: Attempt, will_retry: bool) -> None:
        self._count_attempt(will_retry)
        outcome = attempt.grade.outcome
        line = Text(self._format_attempt(attempt))
        line.highlight_words([f" {outcome.upper()} "], _OUTCOME_COLORS[outcome])
        self._display.remove_task(self._run_tasks.pop(attempt.run))
        description = f"{self.finished_count}/{self.total_count} runs"
        self._display.update(self._batch_task, advance=1, total=self.total_count, description=description)
        self._display.console.print(line, soft_wrap=True)


def _format_run(run: PlannedRun) -> str:
    return f"scenario={run.scenario} arm={run.arm} repetition={run.repetition}"


@contextmanager
def _open_progress_reporter(total_count: int) -> Iterator[_LineReporter]:
    if not sys.stderr.isatty():
        yield _LineReporter(total_count)
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(20), TimeElapsedColumn()
    # A low refresh rate, because rendering competes for CPU with the runs that are being timed.
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as display:
        yield _TerminalReporter(total_count, display)


class InterruptEvent(threading.Event):
    """An event that SIGINT, SIGTERM or SIGHUP sets. `exit_code` is 128 plus the number of the first signal."""

    exit_code: int | None = None

    @contextmanager
    def handle_signals(self, *, raise_exit: bool) -> Iterator[None]:
        """Install the signal handlers for the duration of the context.

        With `raise_exit`, the first signal also raises SystemExit in the main thread, to stop work outside a run.
        """

        def handle_signal(signal_number: int, _: object) -> None:
            is_first = self.exit_code is None
            if is_first:
                self.exit_code = 128 + signal_number
            self.set()
            if raise_exit and is_first:
                raise SystemExit(self.exit_code)

        signal_numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Ignored under nohup.
            signal_numbers.append(signal.SIGHUP)
        previous_handlers = {number: signal.signal(number, handle_signal) for number in signal_numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)


def format_plan(batch: Batch) -> str:
    """Return a summary of the remaining runs of `batch` and their maximum cost."""
    header, runs = batch.header, batch.remaining_runs
    title = f"Batch {header.batch} ({header.tier})"
    if not runs:
        return f"{title}: all {format_count(len(header.plan), 'run')} are recorded."
    scenarios = format_count(len({run.scenario for run in runs}), "scenario")
    arms = format_count(len({run.arm for run in runs}), "arm")
    lines = [f"{title}: {format_count(len(runs), 'run')} planned, over {scenarios}, {arms}."]
    if recorded_count := len(header.plan) - len(runs):
        lines.append(f"{recorded_count} of its {len(header.plan)} are already recorded, and are skipped.")
    if retry_count := len({attempt.run for attempt in batch.attempts} & set(runs)):
        lines.append(f"{format_count(retry_count, 'unfinished attempt')} will be redone, and kept in the log.")
    if header.until_verdict:
        lines.append(f"That is an upper limit: each arm stops once {', '.join(header.primary)} is decided.")
    lines.append(_format_max_cost(batch))
    if batch.uses_judge:
        lines.append("The judge costs extra, within any budget. It is tried on planted answers first.")
    elif batch.bench.file.judge:
        lines.append("The judge is not asked in this tier. `grade --judge` asks it.")
    return "\n".join(lines)


def _format_max_cost(batch: Batch) -> str:
    caps = " and ".join(format_amount(budget.cap, budget.unit) for budget in batch.budgets)
    cap_note = f" The batch is capped at {caps}." if caps else ""
    max_costs = batch.job.get_max_costs_usd(batch.remaining_runs)
    unbounded_count = len(batch.remaining_runs) - len(max_costs)
    max_cost = f"at most {format_amount(sum(max_costs.values()), 'usd')}, by the scenarios' limits"
    if batch.header.tier != "live":
        if batch.paid_arms:
            arms = ", ".join(batch.paid_arms)
            return f"The scripted model does not apply to {arms}: a generic command costs the same as in a live run."
        live_note = "" if unbounded_count else f" Live, it would cost {max_cost}."
        return f"It costs nothing.{live_note}{cap_note}"
    if unbounded_count:
        hint = cap_note or " --budget-usd or --budget-tokens caps the batch."
        runs = format_count(unbounded_count, "run")
        return f"Its maximum cost is unknown: no enforced max_budget_usd bounds {runs}.{hint}"
    return f"It can cost {max_cost}.{cap_note}"


def format_finding(finding: Finding) -> str:
    return format_one_line(f"{finding.status.upper()} {finding.subject}: {finding.message}")


def record_with_progress(
    store: Store,
    batch: Batch,
    interrupt: InterruptEvent,
    *,
    jobs: int | None,
    scheduler: str | None = None,
    preflight: bool = True,
) -> BatchResult:
    """Record the remaining runs of `batch` until all finish or `interrupt` is set. Exit 1 if the preflight fails."""
    with interrupt.handle_signals(raise_exit=True), open_executor(store, batch.job, jobs, scheduler) as executor:
        _enforce_preflight([*executor.run_preflight(preflight), *batch.update_file_digests()])
        with interrupt.handle_signals(raise_exit=False), _open_progress_reporter(len(batch.remaining_runs)) as reporter:
            return record_batch(store, batch, executor, reporter, interrupt)


def _enforce_preflight(findings: Iterable[Finding]) -> None:
    problems = [finding for finding in findings if finding.status != "ok"]
    for finding in problems:
        print_stderr(format_finding(finding))
    if any(finding.status == "failed" for finding in problems):
        print_stderr("The preflight failed, so nothing was recorded.")
        raise SystemExit(1)
