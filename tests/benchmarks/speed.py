"""tracebench beside Inspect AI and agent-vcr, whole processes, in one run: `make bench`. Run it on an idle machine."""

import json
import os
import shutil
import tempfile
from functools import cache
from itertools import count
from pathlib import Path

import click

from tests.benchmarks import commands, harness, proxy, stores, taps, traffic, viewer
from tests.benchmarks.captures import STREAMS
from tests.benchmarks.timing import (
    create_process_action,
    measure_peak_megabytes,
    measure_seconds,
    print_heading,
    print_ratio,
    print_speedup,
)
from tests.support import BIN, ROOT, Cli

PEERS = BIN.parent / "peers/bin"
PROXY_PEERS = BIN.parent / "proxies/bin"
LOG_CACHE = BIN.parent / "bench"
RUNS, MANY, FEW = 1000, 10_000, 10
ROUNDS = 5
SCORE = "--scorer", "includes", "--action", "overwrite", "--display", "none", "--overwrite"
SAMPLES_DF = "import sys; from inspect_ai.analysis import samples_df; assert len(samples_df(sys.argv[1])) == 1000"
API = "import sys; from tracebench import api; api.grade(api.open_store(sys.argv[1]), force=True)"
GRADER = "def is_short(run):\n    return len(run.answer) < {limit} and len(run.continuation.tool_calls) < 30\n"
RECORDED = [f"recorded {client}" for client in stores.MODELS]
MAX_STORE_MEGABYTES = 129
READING = {
    "grade, nothing changed": ["grade"],
    "runs": ["runs"],
    "runs --json": ["runs", "--json"],
    "compare": ["compare"],
    "report": ["report"],
    "report --format html": ["report", "--format", "html"],
    "sql": ["sql", "select arm, avg(total_tokens) from runs group by arm"],
}


class SpeedBenchmark:
    def __init__(self, directory, seed, max_rounds):
        self._max_rounds = max_rounds
        self.cli, self.directory, self.seed = Cli(directory), directory, seed
        create_store, self.log = cache(self._create_store), cache(self._copy_log)
        self.store = lambda kind, runs=RUNS: create_store(kind, runs)
        self.template = cache(lambda client: stores.record_template(self.cli, client))

    def measure_seconds(self, actions, rounds):
        return measure_seconds(actions, min(rounds, self._max_rounds))

    def create_tracebench_action(self, *arguments):
        return create_process_action(BIN / "tracebench", *arguments, env=self.cli.env)

    def create_peer_action(self, program, *arguments):
        return create_process_action(PEERS / program, *arguments, env=self.cli.env, cwd=ROOT)

    def _create_store(self, kind, runs):
        if kind.startswith("recorded "):
            return stores.create_recorded_store(self.cli, self.template(kind.split()[1]), runs, self.seed)
        return stores.create_imported_store(self.cli, kind, runs, self.seed)

    def _create_log_action(self, kind, path):
        return self.create_peer_action("python", "-m", "tests.benchmarks.inspect_logs", kind, RUNS, self.seed, path)

    def _copy_log(self, kind):
        """A real eval takes Inspect minutes, so its logs are kept. Scoring rewrites a log, so this is a copy."""
        if not (cached_log := LOG_CACHE / f"{kind}-{RUNS}-{self.seed}.eval").exists():
            LOG_CACHE.mkdir(exist_ok=True)
            self._create_log_action(kind, cached_log)()
        return Path(shutil.copy(cached_log, self.directory))

    def measure_size(self):
        print_heading(f"The store of {RUNS:,} graded runs, beside Inspect's log of a real eval")
        peer_value = self.log("real").stat().st_size / 1e6
        for kind, target in {"claude": 1, "claude-partial": None}.items():
            print_ratio(kind, self.store(kind).stat().st_size / 1e6, peer_value, target, "MB")
        print_heading(f"The store of {RUNS:,} recorded runs, with traffic and caches, beside the target")
        for kind in RECORDED:
            print_ratio(kind, self.store(kind).stat().st_size / 1e6, MAX_STORE_MEGABYTES, 1, "MB")

    def _create_change_actions(self, kind):
        """Return regrades after each kind of edit, a forced one, and `verify`, which only reads the raw events."""
        store = shutil.copy(self.store(kind), self.directory / f"changed-{self.store(kind).name}")
        directory = self.directory / kind.replace(" ", "-")
        scenario, grader, numbers = directory / "edited.json", directory / "grader.py", count(100)
        grader.write_text(GRADER.format(limit=next(numbers)))
        edited = dict(stores.RECORDED_SCENARIO)

        def regrade(*options):
            stderr = self.cli("grade", "--store", store, "--graders", grader, *options).stderr
            assert f"{RUNS} replayed" in stderr.replace(",", ""), stderr

        def edit_facts(key):
            (fact,) = stores.RECORDED_SCENARIO[key]
            edited[key] = [fact | {"match_any": [*fact["match_any"], f"journal mode {next(numbers)}"]}]
            scenario.write_text(json.dumps(edited))
            regrade("--scenarios", scenario)

        def edit_grader():
            grader.write_text(GRADER.format(limit=next(numbers)))
            regrade()

        return {
            (f"{kind}: custom grader edit", 30): edit_grader,
            (f"{kind}: forbidden fact edit", 30): lambda: edit_facts("forbidden_facts"),
            (f"{kind}: expected fact edit", 30): lambda: edit_facts("expected_facts"),
            (f"{kind}: --force", 15): lambda: regrade("--force"),
            (f"{kind}: verify, in one process", None): self.create_tracebench_action("verify", "--store", store),
        }

    def measure_regrade(self):
        actions = {key: action for kind in RECORDED for key, action in self._create_change_actions(kind).items()}
        for kind in STREAMS:
            action = self.create_tracebench_action("grade", "--force", "--store", self.store(kind))
            actions[f"imported {kind}: --force", 20 if kind == "claude-partial" else 30] = action
        actions["imported claude: Python API", 30] = create_process_action(
            BIN / "python", "-c", API, self.store("claude"), env=self.cli.env
        )
        inspect_actions = {
            stream: self.create_peer_action("inspect", "score", self.log("real"), *SCORE, *stream)
            for stream in ((), ("--stream", 10))
        }
        times = self.measure_seconds(actions | inspect_actions, 3)
        print_heading(f"Regrading {RUNS:,} runs, beside the best inspect score on a real eval's log")
        for label, target in actions:
            print_speedup(label, times[label, target], min(map(times.get, inspect_actions)), target)

    def measure_scale(self):
        forced = {runs: ("grade", "--force", "--store", self.store("claude", runs)) for runs in (RUNS, MANY)}
        times = self.measure_seconds(
            {runs: self.create_tracebench_action(*command) for runs, command in forced.items()}, 3
        )
        peaks = {runs: measure_peak_megabytes(BIN / "tracebench", *forced[runs], env=self.cli.env) for runs in forced}
        print_heading(f"{MANY:,} runs, beside fewer")
        print_ratio(f"grade --force, beside {RUNS:,}", times[MANY], times[RUNS], MANY // RUNS)
        print_ratio(f"its memory, beside {RUNS:,}", peaks[MANY], peaks[RUNS], unit="MB")
        print_ratio("its memory, beside the limit", peaks[MANY], 200, 1, "MB")
        for command in ("show", "cat"):
            times = self.measure_seconds(
                {runs: self._create_single_run_action(command, self.store("claude", runs)) for runs in (FEW, MANY)}, 20
            )
            print_ratio(f"{command}, beside {FEW}", times[MANY], times[FEW], 1.1)

    def measure_growth(self):
        traffic.measure_traffic(self.directory)
        forced = {runs: ("grade", "--force", "--store", self.store("recorded gemini", runs)) for runs in (RUNS, MANY)}
        peaks = {runs: measure_peak_megabytes(BIN / "tracebench", *forced[runs], env=self.cli.env) for runs in forced}
        print_heading(f"{MANY:,} recorded runs, beside {RUNS:,}")
        print_ratio("the memory of grade --force", peaks[MANY], peaks[RUNS], unit="MB")

    def _create_single_run_action(self, command, store):
        return self.create_tracebench_action(
            command, self.cli.json("runs", "--store", store)[-1]["run"], "--store", store
        )

    def measure_read(self):
        actions = {
            (name, runs): self.create_tracebench_action(*command, "--store", self.store("claude", runs))
            for name, command in READING.items()
            for runs in (RUNS, MANY)
        }
        actions |= {kind: self.create_tracebench_action("profile", "--store", self.store(kind)) for kind in RECORDED}
        times = self.measure_seconds(
            actions | {"inspect": self.create_peer_action("python", "-c", SAMPLES_DF, self.log("real"))}, ROUNDS
        )
        print_heading(f"Reading {RUNS:,} runs, beside Inspect's samples_df")
        for name in READING:
            print_speedup(name, times[name, RUNS], times["inspect"], 2)
        for kind in RECORDED:
            print_speedup(f"profile, {kind}", times[kind], times["inspect"], 2)
        print_heading(f"Reading {MANY:,} runs, beside {RUNS:,}")
        for name in READING:
            print_ratio(name, times[name, MANY], times[name, RUNS], 3)

    def measure_start(self):
        directory, store = self.directory / "fresh", self.directory / "fresh.db"
        stores.write_captures(directory, "claude", RUNS, self.seed)
        target_options = "--scenario", directory / "scenario.json", "--arm", "all", "--store", store
        add = self.create_tracebench_action("import", *(directory / arm for arm in stores.ARMS), *target_options)
        actions = {
            "clear": lambda: store.unlink(missing_ok=True),
            "import": add,
            "write": self._create_log_action("messages", self.directory / "fresh.eval"),
            "help": self.create_tracebench_action("--help"),
            "inspect help": self.create_peer_action("inspect", "--help"),
        }
        times = self.measure_seconds(actions, ROUNDS)
        print_heading("Importing and starting, beside Inspect")
        print_speedup(
            f"import of {RUNS:,} captures, beside writing its messages-only log", times["import"], times["write"], 4
        )
        print_speedup("--help", times["help"], times["inspect help"], 20)

    def measure_taps(self):
        taps.measure_taps(self.directory, PEERS / "agent-vcr")

    def measure_proxy(self):
        proxy.measure_proxies(self.cli, PROXY_PEERS)

    def measure_harness(self):
        harness.measure_harness(self.cli)

    def measure_commands(self):
        commands.measure_commands(self.cli, self.store("claude", 40), self.store("claude"))

    def measure_viewer(self):
        viewer.measure_viewer(self.cli)


PARTS = "size", "regrade", "scale", "growth", "read", "start", "taps", "proxy", "harness", "commands", "viewer"


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--seed", default=0, help="Another seed gives other text and token counts.")
@click.option("--rounds", default=20, help="The most rounds of a timed command.")
def main(parts, seed, rounds):
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as directory:
        speed = SpeedBenchmark(Path(directory), seed, rounds)
        for part in parts or PARTS:
            getattr(speed, f"measure_{part}")()


if __name__ == "__main__":
    main()
