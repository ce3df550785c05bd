"""Records the fixture of a new format version, with every kind of chain: `python -m tests.record_store`."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import msgspec

from tests.record_fixtures import BENCHES, replace_machine_paths, trim_requests, trim_transcript
from tests.support import ROOT, Cli
from tracebench.log.database import FORMAT_VERSION
from tracebench.log.events import create_event
from tracebench.log.records import BatchHeader, RunHeader, RunSealed, decode_records
from tracebench.log.store import Store

NOTES = ROOT / "examples/notes"
SCENARIO = NOTES / "scenarios/retry-budget-supersession.json"
CAPTURE = ROOT / "tests/clients/cursor/captures/first.jsonl"


def record_chains(cli):
    for client, bench in BENCHES.items():
        cli("run", NOTES / bench, "--rehearse", "-n", 1, "--scenario", SCENARIO.stem, "--batch", client)
    cli("grade", "--batch", "claude", "--scenarios", SCENARIO, "--revalidate")
    cli("probe", "--tool", "search", "--arguments", '{"query": "bucket"}', "--", "python3", NOTES / "notes.py", "serve")
    cli("import", CAPTURE, "--scenario", SCENARIO, "--arm", "editor")
    cli("record", "--scenario", SCENARIO, "--arm", "editor", "--tokens", 1234, "--success")


def copy_without_machine_paths(source, target, directory):
    """Copy `source` to `target` without this machine's paths. That changes run digests, so batch chains go last."""
    batches = {chain.id for chain in source.list_chains(BatchHeader)}
    for chain in sorted(source.list_chain_ids(), key=batches.__contains__):
        events = trim_requests(source.read_events(chain))
        events = [trim_transcript(replace_machine_paths(event, directory)) for event in events]
        for index, event in enumerate(events):
            for sealed in decode_records([event], RunSealed):
                events[index] = create_event(RunSealed(sealed.run, target.get_run(sealed.run).head), time=event.time)
        target.add_chain(events, chain)
    complete_run = target.list_chains(RunHeader, "claude")[0]
    header = msgspec.structs.replace(complete_run.header, batch="interrupted")
    target.add_chain([create_event(header, time=complete_run.time), *target.read_events(complete_run.id)[1:40]])


def main(directory):
    path = ROOT / f"fixtures/stores/format-{FORMAT_VERSION}.db"
    if path.exists():
        sys.exit(f"{path} exists, and a released format's fixture is never rewritten.")
    record_chains(cli := Cli(directory))
    recorded = shutil.move(cli.store, directory / "recorded.db")
    with Store(recorded) as source, Store(cli.store, create=True) as target:
        copy_without_machine_paths(source, target, directory)
        batches = target.list_batches()
    edited = json.loads(SCENARIO.read_text())
    edited["limits"]["max_injected_context_bytes"] = 100
    (directory / SCENARIO.name).write_text(json.dumps(edited))
    cli("grade", "--batch", "claude", "--scenarios", directory / SCENARIO.name)
    for batch in batches:
        cli("grade", "--batch", batch)
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".json").write_text(cli("verify", "--json").stdout)
    with Store(cli.store) as store:
        store.db.query("vacuum")
    shutil.copyfile(cli.store, path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory).resolve())
