"""Sends one prompt to a judge: as a run of a client with no tools, or to an OpenAI-compatible URL."""

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import msgspec
lazy import httpx2
lazy from yarl import URL

from tracebench.batch.budget import Unit
from tracebench.drivers.base import load_driver
from tracebench.errors import ConfigError
from tracebench.graders.replay import replay_events
from tracebench.log.events import Event, Sink, get_timestamp
from tracebench.log.judge_records import JudgeReply
from tracebench.log.records import ComparisonSettings, RunHeader
from tracebench.loopback import find_proxy_url
from tracebench.providers.prices import compute_charge, has_price
from tracebench.record.client import find_client_executable, load_arm_credentials
from tracebench.record.plan import RunPlan, RunSpec
from tracebench.record.repository import resolve_repository
from tracebench.record.run import record_run
from tracebench.runtime.masking import Masker
from tracebench.runtime.tempdir import open_temp_directory
from tracebench.suite.bench import Arm, Bench, Judge
from tracebench.suite.bench_loader import expand_bench_placeholders
from tracebench.suite.files import raise_if_errors
from tracebench.suite.scenario import Limits, Scenario, Task

type Reservations = Mapping[Unit, float | None]

_NAME = "judge"


class Transport(Protocol):
    judge: Judge

    def send_prompt(self, prompt: str, sink: Sink, reservations: Reservations, stop: threading.Event) -> JudgeReply:
        """Return the reply to `prompt`, and pass the raw events of the exchange to `sink`."""


def create_transport(bench: Bench, budget_units: Sequence[Unit]) -> Transport:
    """Return the transport of the judge of `bench`. Raise an error if it cannot run, or enforce `budget_units`."""
    judge = bench.file.judge or Judge()
    try:
        return (_UrlTransport if judge.url else _ClientTransport)(bench, judge, budget_units)
    except ConfigError as error:
        raise_if_errors(bench.path, [ConfigError(f"judge.{error.key}", error.message)])
        raise


class _ClientTransport:
    def __init__(self, bench: Bench, judge: Judge, budget_units: Sequence[Unit]) -> None:
        self.judge = judge
        self._bench_path = bench.path
        self._driver = load_driver(judge.client or "")
        keys = ("client", "model", "executable", "command", "env", "pass_env", "settings")
        self._arm = Arm(prices=bench.file.prices, **{key: getattr(judge, key) for key in keys})
        if errors := self._driver.validate_arm(self._arm):
            raise errors[0]
        if budget_units and not self._driver.reports_tokens:
            raise ConfigError("client", f"cannot enforce a budget: {judge.client} does not report its usage.")
        self._executable = find_client_executable(self._arm, bench.path)
        with open_temp_directory() as directory:
            self._driver.disable_tools(self._arm, self._executable, directory)
        load_arm_credentials(self._arm, bench.path)

    def send_prompt(self, prompt: str, sink: Sink, reservations: Reservations, stop: threading.Event) -> JudgeReply:
        limits = Limits(timeout_seconds=self.judge.timeout_seconds)
        task = Task(scenario=Scenario(id=_NAME, continuation_prompt=prompt, limits=limits))
        header = RunHeader(batch=_NAME, scenario=_NAME, arm=_NAME, repetition=1, tier="live", client=self._arm.client)
        events: list[Event] = []
        with open_temp_directory() as directory:
            spec = RunSpec(
                arm_name=_NAME,
                arm=self._driver.disable_tools(self._arm, self._executable, directory),
                task=task,
                repository=resolve_repository(task),
                bench_path=self._bench_path,
                tier="live",
                comparison_settings=ComparisonSettings(),
            )
            seal = record_run(
                RunPlan(spec, header, reservations.get("usd"), reservations.get("tokens")), events.append, stop
            )
        for event in events[1:-1]:  # The judgement's chain has its own header and seal.
            sink(event)
        run = replay_events(_NAME, events)
        trajectory = run.continuation
        if trajectory is None:
            return JudgeReply(error=seal.detail or run.parser_error or "the client printed nothing")
        reply = JudgeReply(total_tokens=trajectory.all_model_tokens.total, cost_usd=trajectory.cost_usd)
        if trajectory.tool_calls:
            reply.error = "the judge called a tool"
        elif run.answer is None:
            reply.error = trajectory.failure_detail or seal.detail or "the client gave no answer"
        else:
            reply.text = run.answer
        return reply


class _Message(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    message: _Message


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class _UrlTransport:
    def __init__(self, bench: Bench, judge: Judge, budget_units: Sequence[Unit]) -> None:
        self.judge = judge
        self._prices = bench.file.prices
        self._headers = {"content-type": "application/json"}
        self._masker = Masker()
        base_url = expand_bench_placeholders(judge.url, Path(bench.path))
        if not base_url.startswith(("http://", "https://")) or "${" in base_url:
            raise ConfigError("url", f'"{judge.url}" does not expand to an http or https URL.')
        self._url = base_url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        if name := judge.api_key_env:
            if not (key := os.environ.get(name, "").strip()):
                raise ConfigError("api_key_env", "the variable that it names is not set.")
            self._headers["authorization"] = f"Bearer {key}"
            self._masker.add_secret(name, key)
        if "usd" in budget_units and not has_price(judge.model or "", self._prices):
            message = f'cannot enforce --budget-usd: add [prices."{judge.model}"], with 0 for a free model.'
            raise ConfigError("model", message)

    def send_prompt(self, prompt: str, sink: Sink, reservations: Reservations, stop: threading.Event) -> JudgeReply:
        body = msgspec.json.encode({"model": self.judge.model, "messages": [{"role": "user", "content": prompt}]})
        sink(Event(get_timestamp(), "harness", "judge.sent", body))
        try:
            proxy = str(find_proxy_url(URL(self._url)) or "") or None
            with httpx2.Client(proxy=proxy, trust_env=False, verify=httpx2.create_ssl_context()) as http:
                response = http.post(self._url, content=body, headers=self._headers, timeout=self.judge.timeout_seconds)
        except httpx2.ConnectError as error:
            return JudgeReply(error=f"cannot connect to judge.url: {error}", total_tokens=0, cost_usd=0)
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            return JudgeReply(error=self._masker.mask_text(f"{type(error).__name__}: {error}"))
        content = self._masker(response.content)
        sink(Event(get_timestamp(), "harness", "judge.received", content, masked=content != response.content))
        if not response.is_success:
            message = f"HTTP {response.status_code}: {content[:500].decode(errors='replace')}"
            return JudgeReply(error=message, total_tokens=0, cost_usd=0)
        reply = JudgeReply()
        if charge := compute_charge(self._url, body, content, self._prices):
            reply.total_tokens, reply.cost_usd = charge.total_tokens, charge.cost_usd
        try:
            reply.text = msgspec.json.decode(content, type=_Completion).choices[0].message.content or ""
        except (ValueError, IndexError, RecursionError) as error:
            reply.error = f"the response is not a chat completion: {error}"
        return reply
