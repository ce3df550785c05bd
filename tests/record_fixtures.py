"""Records fixtures/trajectories: the example benches through the real clients, in rehearsal. `make fixtures`."""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

from tests.support import ROOT, Cli
from tracebench.exchange.fixture import FixtureRun, find_fixtures, read_events, write_events
from tracebench.graders.replay import replay_events
from tracebench.log.request_deltas import DeltaEncoder, is_request_event, restore_requests

BENCHES = {"claude": "bench.toml", "codex": "codex.toml", "gemini": "gemini.toml"}
LONG_TEXT = 160
CLIENT_PROMPTS = re.compile(
    rb'"attachment":\{"type":"(?!hook)|"type":"(api-request|world_state)|thread_settings_applied'
)


def trim_vendor_text(value, get_retained_text):
    """Return `value` without tool descriptions, and with only `get_retained_text(text)` of each long string."""
    match value:
        case dict():
            return {
                key: trim_vendor_text(item, get_retained_text)
                for key, item in value.items()
                if key not in ("tools", "input_schema")
            }
        case list():
            return [trim_vendor_text(item, get_retained_text) for item in value]
        case str() if len(value) > LONG_TEXT:
            return get_retained_text(value) or "[trimmed]"
    return value


def trim_transcript(event):
    if event.source != "transcript":
        return event

    def get_addon_text(text):
        return text if re.search(r"- Source:|mcp__notes", text) else ""

    records = (json.loads(line) for line in event.data.splitlines() if not CLIENT_PROMPTS.search(line))
    lines = (json.dumps(trim_vendor_text(line, get_addon_text), separators=(",", ":")) for line in records)
    return replace(event, data="".join(f"{line}\n" for line in lines).encode())


def trim_requests(events):
    """Return `events` with the vendor's prompts and tools removed from the model requests. Hook context stays."""
    replies = (json.loads(event.data) for event in events if (event.source, event.kind) == ("hook", "stdout"))
    contexts = dict.fromkeys(reply["hookSpecificOutput"]["additionalContext"] for reply in replies)

    def get_addon_text(text):
        if text.startswith(("{", "- Source:")):
            return text
        return "\n".join(context for context in contexts if context in text)

    encoder = DeltaEncoder()
    trimmed_events = []
    for event in restore_requests(events):
        if is_request_event(event):
            event = replace(event, data=json.dumps(trim_vendor_text(json.loads(event.data), get_addon_text)).encode())
        trimmed_events.append(encoder.encode_event(event))
    return trimmed_events


def replace_machine_paths(event, directory):
    data = event.data
    for real_path, replacement in (
        (directory, "/example"),
        (sys.prefix, "/example/venv"),
        (ROOT, "/example/tracebench"),
        (sys.base_prefix, "/example/python"),
    ):
        for encode_path in (str, lambda path: re.sub(r"[\W_]", "-", str(path))):
            data = data.replace(encode_path(real_path).encode(), encode_path(replacement).encode())
    return replace(event, data=data, origin=event.origin.replace(re.sub(r"[\W_]", "-", str(directory)), "-example"))


def record_client_fixtures(client, bench, directory):
    cli = Cli(directory)
    cli("run", ROOT / "examples/notes" / bench, "--rehearse", "-n", 1)
    cli("export", "--format", "fixture", "-o", directory / "exported")
    for exported in find_fixtures(directory / "exported"):
        original_events = [replace_machine_paths(event, directory) for event in trim_requests(read_events(exported))]
        events = list(map(trim_transcript, original_events))
        run = replay_events("fixture", events)
        target = ROOT / "fixtures/trajectories" / client / f"{run.header.scenario}-{run.header.arm}"
        write_events(target, events)
        fixture = FixtureRun(target, update=True)
        assert run.phases == replay_events("fixture", original_events).phases, (
            f"{target}: trimming changed what the run says"
        )
        fixture.expect(fixture.grade())


if __name__ == "__main__":
    shutil.rmtree(ROOT / "fixtures/trajectories", ignore_errors=True)
    for client, bench in BENCHES.items():
        with tempfile.TemporaryDirectory() as directory:
            record_client_fixtures(client, bench, Path(directory).resolve())
