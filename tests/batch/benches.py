"""Small benches whose client is a shell script, and helpers that inspect a batch while it is recorded."""

import json
import sys
from collections import Counter
from contextlib import contextmanager
from itertools import product

import msgspec
import tomli_w

from tests.support import ROOT
from tracebench.log.records import RunHeader
from tracebench.log.store import Store
from tracebench.model_server.dialect import Dialect
from tracebench.model_server.scripted import ScriptedModel
from tracebench.suite.script import Script

TOKENS_PER_RUN = 100

# Logs each call to calls.log. While a `hold-N` file exists, the N-th and later calls block.
AGENT_SCRIPT = """\
echo "$1 $2 $$" >> "$(dirname "$0")/calls.log"
count=$(grep -n " $$$" "$(dirname "$0")/calls.log" | tail -n 1 | cut -d: -f1)
for hold in "$(dirname "$0")"/hold-*; do
    while [ -e "$hold" ] && [ "$count" -ge "${hold##*-}" ]; do sleep 0.05; done
done
[ -e "$(dirname "$0")/broken-$1" ] && exit 3
echo "$1 says $3"
"""


def create_agent_arm(name, answer):
    return {"command": ["sh", "{bench}/agent.sh", name, "{scenario}", answer]}


@contextmanager
def serve_metered_arm(answer):
    """Yield an arm whose every run gets `answer` from a local model, for `TOKENS_PER_RUN` tokens."""
    step = {"text": answer, "usage": {"input_tokens": TOKENS_PER_RUN - 10, "output_tokens": 10}}
    script = msgspec.convert({"continuation": [step] * 50}, Script)
    with ScriptedModel(Dialect(), lambda event: None, script=script) as model:
        command = [sys.executable, "-IS", str(ROOT / "tests/clients/generic/chat_agent.py"), "small", "{prompt}"]
        yield {"command": command, "env": {"OPENAI_BASE_URL": f"{model.url}/v1"}}


def create_scenario(scenario_id, **keys):
    facts = [{"id": "colour", "match_any": ["mauve"]}]
    return {"id": scenario_id, "continuation_prompt": "Which colour?", "expected_facts": facts} | keys


def write_bench(directory, scenarios=None, **keys):
    """Write a bench and return its path. By default it has two scenarios and two arms, and only `knows` passes."""
    (directory / "scenarios").mkdir(parents=True, exist_ok=True)
    (directory / "agent.sh").write_text(AGENT_SCRIPT)
    for scenario in scenarios or [create_scenario("one"), create_scenario("two")]:
        (directory / "scenarios" / f"{scenario['id']}.json").write_text(json.dumps(scenario))
    arms = keys.get("arms") or {
        "guesses": create_agent_arm("guesses", "beige"),
        "knows": create_agent_arm("knows", "mauve"),
    }
    bench = {"client": "generic", "scenarios": ["scenarios"], "repetitions": 2, "baseline": next(iter(arms))}
    bench["sandbox"] = "off"  # A sandbox would discard calls.log.
    (directory / "bench.toml").write_text(tomli_w.dumps(bench | keys | {"arms": arms}))
    return directory / "bench.toml"


def read_agent_calls(directory):
    """Return the arm, scenario and pid of each call of the agent script."""
    log = directory / "calls.log"
    return [tuple(line.split()) for line in log.read_text().splitlines()] if log.exists() else []


def read_run_headers(path):
    with Store(path) as store:
        return [chain.header for chain in store.list_chains(RunHeader)]


def count_cells(runs):
    return Counter((run["scenario"], run["arm"], run["repetition"]) for run in runs if not run["replaced"])


def build_expected_cells(repetitions, scenarios=("one", "two")):
    return Counter(product(scenarios, ("guesses", "knows"), range(1, repetitions + 1)))
