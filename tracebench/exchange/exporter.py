"""Exports stored runs as scrubbed fixtures or as ATIF."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tracebench.errors import TracebenchError, suggest_name
from tracebench.exchange.atif import to_atif
from tracebench.exchange.fixture import FixtureRun, strip_binary_hunks, write_events
from tracebench.graders.grade import Grader
from tracebench.grading.cache import replay_run
from tracebench.log.atomic import write_atomically
from tracebench.log.events import Event, Phase
from tracebench.log.records import RunHeader
from tracebench.log.store import Chain, Store
from tracebench.suite.events import create_scenario_event

# A word boundary that also matches after a JSON escape such as `\n`.
_START = rb"(?:(?<![\w\\])|(?<=\\[nrt]))"
_VALUE = rb"[\w.~+/=-]"
_KEY_PATTERNS = (
    rb"sk[-_][\w-]{16,}",
    rb"(?:gh[pousr]|github_pat|npm|hf)_\w{20,}",
    rb"(?:glpat|xox[a-z])-[\w-]{10,}",
    rb"(?:AKIA|ASIA)[A-Z0-9]{16}",
    rb"(?:AIza|ya29\.)[\w.-]{30,}",
    rb"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",
)
_SECRET_NAME = rb"(?i:[_-]key|apikey|token|secret|password|passwd|credentials?|cookie)"
_RULES = [
    (rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^\"]{0,8000}?-----END [A-Z ]{0,20}PRIVATE KEY-----", b"[secret]"),
    (_START + b"(?:" + b"|".join(_KEY_PATTERNS) + b")", b"[secret]"),
    (rb"((?:Bearer|Authorization: Basic) )" + _VALUE + b"{12,}", rb"\1[secret]"),
    (rb"(://[^\s:/@\"]{0,99}:)[^\s/@\"]{1,200}@", rb"\1[secret]@"),
    # An unquoted value after a quoted name is a JSON number, which has to stay one.
    (b"(" + _SECRET_NAME + rb"(?:\\*[\"'] ?: ?\\*[\"']| ?[=:] ?\\*[\"']?))" + _VALUE + b"{8,}", rb"\1[secret]"),
    (_START + rb"[\w.+-]{1,64}@(?:[\w-]{1,63}\.){1,8}[A-Za-z]{2,24}\b", b"user@example.com"),
    (_START + rb"/(?:(?:home|Users)/[\w.-]+|root(?![\w.-]))", b"/home/user"),
    (_START + rb"-(?:home|Users)-[\w.]+", b"-home-user"),  # Project directories of Claude Code and Cursor.
    (rb"([A-Z]:\\+Users\\+)[\w.-]+", rb"\1user"),
]
_COMPILED_RULES = [(re.compile(pattern), replacement) for pattern, replacement in _RULES]


class Scrubber:
    """Replaces secrets, `canaries`, home paths and e-mail addresses in the bytes of a run that will be shared.

    A string gets the same replacement in the scenario and in the evidence, so the run's grade does not change.
    """

    def __init__(self, canaries: Sequence[str] = (), home: str = "") -> None:
        replacements = {canary: f"canary-{number:04}" for number, canary in enumerate(canaries, 1)}
        if home.count("/") > 1:
            replacements[home] = "/home/user"
        forms = {
            form: replacement
            for text, replacement in replacements.items()
            for form in (text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1])
        }
        self._rules = [
            (re.compile(re.escape(form.encode()), re.IGNORECASE), forms[form].encode())
            for form in sorted(forms, key=len, reverse=True)
        ] + _COMPILED_RULES

    def __call__(self, data: bytes) -> bytes:
        for pattern, replacement in self._rules:
            data = pattern.sub(replacement, data)
        return data


Run = Chain[RunHeader]


def select_runs(
    store: Store, prefixes: Sequence[str], batches: Sequence[str], arms: Sequence[str], scenarios: Sequence[str]
) -> list[Run]:
    """Return the runs with one of the id `prefixes` or in `batches`, filtered by `arms` and `scenarios`.

    With neither `prefixes` nor `batches`, the most recently written batch is used.
    """
    names = [store.resolve_batch(name) for name in batches] if batches or prefixes else [store.resolve_batch()]
    named = [*map(store.get_run, prefixes), *(run for name in names for run in store.list_chains(RunHeader, name))]
    runs = list({run.id: run for run in named}.values())
    for key, requested in (("arm", arms), ("scenario", scenarios)):
        available = {getattr(run.header, key) for run in runs}
        for name in requested:
            if name not in available:
                raise TracebenchError(f'None of these runs has the {key} "{name}". {suggest_name(name, available)}')
        runs = [run for run in runs if not requested or getattr(run.header, key) in requested]
    return runs


def export_fixtures(
    store: Store, runs: Sequence[Run], output_directory: Path, graders: Sequence[Grader]
) -> Iterator[Path]:
    """Write each of `runs` under `output_directory`, scrubbed and with its expected grade. Yield each directory."""
    for run in runs:
        replayed = replay_run(store, run.id)
        scrub = Scrubber(replayed.scenario.canaries, str(Path.home()))
        # Use the latest edit of the scenario, so that the fixture expects the grade that the store shows.
        events = [
            create_scenario_event(replayed.scenario, replayed.hidden_digest) if event.kind == "scenario" else event
            for event in strip_binary_hunks(replayed.events)
        ]
        target = output_directory / _get_file_name(run)
        write_events(target, (_scrub_event(event, scrub) for event in events))
        fixture = FixtureRun(target, update=True)
        fixture.expect(fixture.grade(graders))
        yield target


def format_atif(store: Store, run: Run, phase: Phase = "continuation") -> str:
    return msgspec.json.format(msgspec.json.encode(to_atif(replay_run(store, run.id), phase))).decode()


def export_atif(store: Store, runs: Sequence[Run], output_directory: Path) -> Iterator[Path]:
    """Write one ATIF file per phase of each of `runs` to `output_directory`, and yield each path."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for run in runs:
        suffixes: dict[Phase, str] = {"continuation": ".json"}
        if any(row.phase == "setup" for row in store.read_rows(run.id)):
            suffixes["setup"] = ".setup.json"
        for phase, suffix in suffixes.items():
            path = output_directory / (_get_file_name(run) + suffix)
            write_atomically(path, format_atif(store, run, phase).encode())
            yield path


def _scrub_event(event: Event, scrub: Scrubber) -> Event:
    data, origin = scrub(event.data), scrub(event.origin.encode()).decode()
    return replace(event, data=data, origin=origin, masked=event.masked or data != event.data)


def _get_file_name(run: Run) -> str:
    """Return a safe file name for `run`. Its scenario and arm names may come from an untrusted store."""
    parts = run.header.scenario[:80], run.header.arm[:60], run.id[:12]
    return re.sub(r"[^\w-]", "_", "-".join(parts), flags=re.ASCII)
