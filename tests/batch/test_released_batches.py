"""A batch that the first release began can be resumed. When this fails, fix the code, never `HEADER`."""

import json

from tracebench.log.events import Event, get_timestamp
from tracebench.log.store import Store

FILES = {
    "bench.toml": """
client = "generic"
scenarios = ["scenario.json"]
baseline = "native"
[arms.native]
command = ["echo", "beige"]
[arms.addon]
command = ["sh", "{bench}/agent.sh"]
""",
    "agent.sh": "echo mauve\n",
    "scenario.json": json.dumps(
        {"id": "colour", "continuation_prompt": "Which?", "expected_facts": [{"id": "c", "match_any": ["mauve"]}]}
    ),
}
# The batch header that commit 5fbb366 wrote for `FILES`.
HEADER = {
    "kind": "batch",
    "batch": "old",
    "tier": "live",
    "plan": [{"scenario": "colour", "arm": arm, "repetition": 1} for arm in ("native", "addon")],
    "bench_digest": "fc33580394f4dfb8",
    "parts": {
        'arm "native"': "01c0408a4e77fecb",
        'arm "addon"': "619c448253c86ca7",
        'scenario "colour"': "13de7219df6c9180",
        "build or prepare": "643d5437104296e2",
        "margin, vary, graders, network_policy or cache_state": "7e892d5d2f874476",
        "--timeout-scale": "d0ff5974b6aa52cf",
        "file agent.sh": "22cab6939aa3a53f",
        'repository of "colour"': "",
    },
}


def test_batch_of_first_release_resumes(cli):
    for name, text in FILES.items():
        (cli.directory / name).write_text(text)
    with Store(cli.store, create=True) as store:
        store.add_chain([Event(get_timestamp(), "harness", "batch", json.dumps(HEADER).encode())])
    cli("run", "-y", "--resume", "--batch", "old")
    assert {run["arm"]: run["outcome"] for run in cli.json("runs")} == {"native": "fail", "addon": "pass"}
