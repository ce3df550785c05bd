"""Asks the judge of a bench for the judgements that runs lack, and appends each request and reply as a chain."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from tracebench.batch.attempts import load_attempts, read_spend
from tracebench.batch.bench_digest import compute_digest
from tracebench.batch.budget import Budget, Unit
from tracebench.batch.judge_prompts import format_prompt, plant_answers
from tracebench.batch.judge_transports import Transport, create_transport
from tracebench.errors import TracebenchError
from tracebench.graders.facts import iter_questions
from tracebench.graders.grade import Grader
from tracebench.graders.judgements import Question, compute_text_digest, evaluate_trial
from tracebench.graders.replay import Replay, replay_events
from tracebench.grading.amendments import READ_ERRORS, Amendments, RunChain, find_replaced_runs
from tracebench.grading.judge_log import JudgeLog
from tracebench.log.events import create_event, get_timestamp
from tracebench.log.judge_records import JudgeHeader, JudgementHeader, JudgeReply, JudgeRequest, PlantedAnswer
from tracebench.log.records import BatchHeader, PlannedRun, RunHeader, Seal
from tracebench.log.store import Store
from tracebench.log.writer import ChainWriter
from tracebench.suite.bench import Bench
from tracebench.suite.scenario import Scenario
from tracebench.text import format_count, format_one_line

_CONCURRENT_REQUESTS = 4
_MAX_CONSECUTIVE_FAILURES = 3
# Budgets estimate a spend per arm. No arm has an empty name.
_JUDGE_ARM = ""


class _Request(NamedTuple):
    scenario: str | None
    """None for a planted answer."""
    key: str
    vote: int
    question: Question


class JudgeSession:
    """Spends on the judge of `bench` for `batch`, within `budgets`, until `stop` is set."""

    def __init__(self, store: Store, batch: str, bench: Bench, budgets: Sequence[Budget], stop: threading.Event):
        self._store = store
        self._batch = batch
        self._budgets = budgets
        self._stop = stop
        self._transport: Transport = create_transport(bench, [budget.unit for budget in budgets])
        settings = self._transport.judge
        identity = settings.client, settings.url, settings.model, settings.command, settings.env, settings.settings
        self._header = JudgeHeader(
            batch=batch,
            digest=compute_digest(identity),
            client=settings.client,
            model=settings.model,
            votes=settings.votes,
        )
        self._log = JudgeLog(store, batch)
        self._replies: dict[str | None, dict[tuple[str, int], str]] = {}
        self._pending: dict[tuple[str | None, str, int], _Request] = {}
        self._lock = threading.Lock()
        self._failure_count = 0
        self._last_error = ""
        self.request_count = 0
        self.block_reason: str | None = "it has had no trial"

    def run_trial(self, scenarios: Iterable[Scenario]) -> None:
        """Make this the judge of the batch, and try it on answers planted from the facts of `scenarios`."""
        planted = list(plant_answers(scenarios))
        self._header.trial = [PlantedAnswer(kind, item.compute_key(self._header.digest)) for kind, item in planted]
        self._queue_questions(None, (question for _, question in planted))
        select_judge(self._store, self._header)
        self._send_pending()
        self.block_reason = evaluate_trial(self._header, self._replies[None]).block_reason

    def judge_runs(self, replays: Iterable[Replay]) -> None:
        """Obtain the judgements that `replays` lack, and those that earlier calls could not obtain."""
        if self.block_reason is None:
            for run in replays:
                self._queue_questions(run.header.scenario, iter_questions(run))
            self._send_pending()

    def describe_pending(self) -> str | None:
        """Return why some requests have no reply, or None if all have one."""
        if not self._pending:
            return None
        missing = f"the judge has {format_count(len(self._pending), 'request')} left"
        if self._stop.is_set():
            return f"{missing}: interrupted."
        for budget in self._budgets:
            if not self._failure_count and budget.compute_reservation(_get_budget_key(""), 1) is None:
                return f"{missing}: {budget.describe_exhaustion('request')}"
        return f"{missing}: {self._last_error}"

    def _queue_questions(self, scenario_id: str | None, questions: Iterable[Question]) -> None:
        if scenario_id not in self._replies:
            self._replies[scenario_id] = self._log.read_replies(scenario_id)
        for question in questions:
            key = question.compute_key(self._header.digest)
            for vote in range(1, self._header.votes + 1):
                if (key, vote) not in self._replies[scenario_id]:
                    self._pending[scenario_id, key, vote] = _Request(scenario_id, key, vote, question)

    def _send_pending(self) -> None:
        # Under a budget, each request starts only when the spend of all earlier ones is known.
        with ThreadPoolExecutor(1 if self._budgets else _CONCURRENT_REQUESTS) as threads:
            try:
                list(threads.map(self._send_request, list(self._pending.values())))
            except BaseException:
                self._stop.set()
                raise

    def _send_request(self, request: _Request) -> None:
        """Send and record `request`, unless the session must stop. It stays pending unless a reply arrives."""
        budget_key = _get_budget_key(request.key)
        amounts = {budget.unit: budget.compute_reservation(budget_key, 1) for budget in self._budgets}
        if self._stop.is_set() or self._failure_count >= _MAX_CONSECUTIVE_FAILURES or None in amounts.values():
            return
        for budget in self._budgets:
            budget.reserve_amount(budget_key, amounts[budget.unit] or 0)
        header = JudgementHeader(
            batch=self._batch,
            key=request.key,
            vote=request.vote,
            scenario=request.scenario,
            answer_digest=compute_text_digest(request.question.answer),
        )
        prompt = format_prompt(request.question)
        with ChainWriter(self._store, header=create_event(header)) as writer:
            writer(create_event(JudgeRequest(prompt=prompt)))
            reply = self._transport.send_prompt(prompt, writer, amounts, self._stop)
            writer(create_event(reply))
        with self._lock:
            self.request_count += 1
            _record_judge_spend(self._budgets, reply, request.key)
            if reply.text is None:
                self._failure_count += 1
                self._last_error = f"a request failed: {format_one_line(reply.error, 300)}"
            else:
                self._failure_count = 0
                self._replies[request.scenario][request.key, request.vote] = reply.text
                del self._pending[request[:3]]


def _get_budget_key(key: str) -> PlannedRun:
    return PlannedRun(key, _JUDGE_ARM, 1)


def _record_judge_spend(budgets: Sequence[Budget], reply: JudgeReply, key: str = "") -> None:
    """Charge `budgets` with `reply`, the result of the request for `key`."""
    for budget in budgets:
        budget.record_spend(_get_budget_key(key), reply.cost_usd if budget.unit == "usd" else reply.total_tokens)


def record_earlier_spend(store: Store, batch: str, budgets: Sequence[Budget]) -> None:
    """Charge `budgets` with every stored request to a judge of `batch`."""
    if budgets:
        for reply in JudgeLog(store, batch).iter_replies():
            _record_judge_spend(budgets, reply)


def select_judge(store: Store, header: JudgeHeader) -> None:
    """Append `header` to `store`, unless it already is the latest of its batch."""
    earlier = store.list_chains(JudgeHeader, header.batch)
    if not earlier or earlier[-1].header != header:
        # The latest header applies, so this one must sort last even if the clock has gone backwards.
        time = max([get_timestamp(), *(chain.time + 1 for chain in earlier)])
        store.add_chain([create_event(header, time=time), create_event(Seal())])


def remove_judge(store: Store, batch: str, _: Sequence[Grader]) -> None:
    """The step of `grade --drop-judge`. The judgements of `batch` stay in the log."""
    if JudgeLog(store, batch).judge is None:
        raise TracebenchError(f'--drop-judge: batch "{batch}" has no judge.')
    select_judge(store, JudgeHeader(batch=batch))


def replay_batch(store: Store, batch: str) -> Iterable[Replay]:
    """Yield `replay_runs` of the runs of `batch` that comparisons use."""
    runs = [run for run in store.list_chains(RunHeader, batch) if not run.is_recording]
    replaced_ids = find_replaced_runs(store, runs)
    return replay_runs(store, batch, [run for run in runs if run.id not in replaced_ids])


def replay_runs(store: Store, batch: str, runs: Sequence[RunChain]) -> Iterable[Replay]:
    """Yield the replay of each readable one of `runs` of `batch`, with its scenario edits and revalidations."""
    amendments = Amendments.from_store(store, batch)
    for run in runs:
        edits = amendments.edits.get(run.header.scenario, ())
        with suppress(*READ_ERRORS):
            yield replay_events(run.id, store.read_events(run.id), edits, amendments.read_revalidations(store, run.id))


class StoredBatchJudge:
    """The step of `grade --judge`. `caps` limit its own spend; without any, the batch's budgets apply to the total."""

    def __init__(self, bench: Bench, caps: dict[Unit, float | None], progress: Callable[[str], None]) -> None:
        if bench.file.judge is None:
            raise TracebenchError(f"{bench.path}: --judge needs a [judge] table, and the bench has none.")
        self._bench = bench
        self._caps = caps
        self._progress = progress
        self.problem: str | None = None

    def __call__(self, store: Store, batch: str, graders: Sequence[Grader]) -> None:
        budgets = _create_budgets(self._caps) or _load_budgets(store, batch, graders)
        session = JudgeSession(store, batch, self._bench, budgets, threading.Event())
        scenarios = {run.header.scenario: run.scenario for run in replay_batch(store, batch)}
        tasks = {task.scenario.id: task.scenario for tasks in self._bench.tasks.values() for task in tasks}
        for scenario_id in sorted(scenarios.keys() & tasks.keys()):
            stored, current = scenarios[scenario_id], tasks[scenario_id]
            if (stored.rubrics, stored.expected_facts) != (current.rubrics, current.expected_facts):
                self._progress(f"The bench has other facts or rubrics for {scenario_id}. --scenarios applies them.")
        self._progress("Trying the judge on planted answers, then judging the runs.")
        session.run_trial(scenarios.values())
        session.judge_runs(replay_batch(store, batch))
        self._progress(f"Sent {format_count(session.request_count, 'request')} to the judge.")
        self.problem = session.describe_pending()
        if session.block_reason and not self.problem:
            self.problem = f"the judge is blocked: {session.block_reason}. Choose another model, or use --drop-judge."


def _create_budgets(caps: dict[Unit, float | None]) -> list[Budget]:
    return [Budget(unit, cap, {}) for unit, cap in caps.items() if cap]


def _load_budgets(store: Store, batch: str, graders: Sequence[Grader]) -> list[Budget]:
    """Return the budgets of the last invocation of `batch`, charged with all that the batch has spent."""
    invocations = store.list_chains(BatchHeader, batch)
    if not invocations:
        return []
    header = invocations[-1].header
    budgets = _create_budgets({"usd": header.budget_usd, "tokens": header.budget_tokens})
    if budgets:
        for attempt in load_attempts(store, batch, store.list_chains(RunHeader, batch), graders):
            spend = read_spend(store, attempt)
            for budget in budgets:
                budget.record_spend(attempt.run, spend[budget.unit])
        record_earlier_spend(store, batch, budgets)
    return budgets
