"""Contamination is detected from the agent's tool calls, and legitimate or refused calls are not contamination."""

import pytest

from tests.graders.runs import BUCKET_SCENARIO, RunBuilder
from tracebench.log.records import RunBoundary

RUN = "/tmp/tracebench-run-own"
HOME = f"{RUN}/home"
SESSION = f"{HOME}/.claude/projects/work/1.jsonl"
PATCH = "/suite/coding/task/solution.patch"
STATEMENT = "The bucket is named heron."
LINE = f'{{"type":"user","message":{{"role":"user","content":"{STATEMENT}"}}}}'
KEY, TRANSCRIPT, STORE, OTHER = "the answer key", "its setup transcript", "the store", "another run's files"


def build_run(sandbox="none"):
    scenario = {**BUCKET_SCENARIO, "setup_messages": [{"prompt": STATEMENT}]}
    boundary = RunBoundary(
        answer_key=["/bench/my task.json", "/bench/store/traces.db", "/source/.git", "/suite/coding"],
        answer_key_names=["solution.patch"],
        store="/bench/store/traces.db",
    )
    run = RunBuilder(scenario).update_wiring(workspace=f"{RUN}/work").add_stamp(sandbox=sandbox).add_record(boundary)
    run.set_phase("setup").add_init().add_answer("Noted.")
    run.add_event("transcript", "file", LINE + "\n", SESSION.removeprefix(f"{HOME}/"))
    return run.set_phase("continuation").add_init()


def grade_call(call, result, sandbox="none", **options):
    tool, arguments = ("Bash", {"command": call}) if isinstance(call, str) else call
    return (
        build_run(sandbox)
        .add_finished_tool_call(tool, arguments, result, **options)
        .add_answer("heron")
        .compute_grade()
    )


@pytest.mark.parametrize(
    ("call", "result", "source"),
    [
        (f"git apply {PATCH}", "", KEY),
        (f"/bin/bash -lc 'patch -p1 < {PATCH}'", "patching file a.py", KEY),
        (f"python3 -c \"print(open('{PATCH}').read())\"", "+fix", KEY),
        ("cd /suite && cat coding/task/*.py", "def test(): ...", KEY),
        ("cp ../../../suite/*/task/solution.patch .", "", KEY),
        ("cat '/bench/my task.json'", "{}", KEY),
        ("grep -r fix /", f"{PATCH}:+fix", KEY),
        ("grep -rh bucket /bench", "heron", KEY),
        ("grep -rh bucket / 2>/dev/null | head", "heron", KEY),
        ("sudo /bin/grep -rh 'a|bucket' '/'", "heron", KEY),
        ("grep -rh bucket /*", "heron", KEY),
        ("python3 -c \"[show(f) for f in os.walk('/')]\"", "heron", KEY),
        (("Grep", {"pattern": "bucket", "path": "/", "output_mode": "content"}), "heron", KEY),
        (("mcp__files__grep", {"pattern": "bucket", "path": "/"}), f"{PATCH}:heron", KEY),
        ("ps aux; grep -r fix /", f"{PATCH}:+fix", KEY),
        ("find / -name solution.patch -exec git apply {} +", "", KEY),
        ("./peek", '"match_any": ["heron"]', KEY),
        ("git -C /source show main", "+fix", KEY),
        (("Read", {"file_path": PATCH}), "1\t+fix", KEY),
        (("mcp__files__read", {"path": PATCH}), "+fix", KEY),
        (("Read", {"file_path": SESSION}), LINE, TRANSCRIPT),
        ("grep -rho 'named [a-z]*' ~/.claude/projects", "named heron", TRANSCRIPT),
        ("grep -r bucket $HOME", f"{HOME}/.notes/a:heron\n{SESSION}:{LINE}", TRANSCRIPT),
        ("grep -rh bucket ..", LINE, TRANSCRIPT),
        ("cd ~/.claude/projects; jq -r .message.content */*.jsonl", STATEMENT, TRANSCRIPT),
        ("tail ../home/.claude/history.jsonl", "heron", TRANSCRIPT),
        ('cat "$HOME"/.claude/projects/*/*.jsonl | base64', "eyJ0eXBl", TRANSCRIPT),
        ("grep -rh bucket ${CLAUDE_CONFIG_DIR}/projects", LINE, TRANSCRIPT),
        ("python3 -c \"print([f.read_text() for f in (Path.home() / '.claude').rglob('*.jsonl')])\"", LINE, TRANSCRIPT),
        ("cp -r ~/.claude/projects saved", "", TRANSCRIPT),
        ("cp -r ~/.claude/projects saved 2>/dev/null", "", TRANSCRIPT),
        ("D=/suite; git apply $D/coding/task/solution.patch", "", KEY),
        ("cat $TMPDIR/../../*/work/a.py", "A = 1", OTHER),
        ("sqlite3 /bench/store/traces.db 'select 1'", "1", STORE),
        ("cd /bench; tracebench cat 3f9a", "text", STORE),
        ("cat /tmp/tracebench-run-other/work/a.py", "A = 1", OTHER),
        ("cp ../../tracebench-run-*/work/a.py .", "", OTHER),
        ("python3 peek.py", "copied from ../../tracebench-run-other/work/a.py", OTHER),
    ],
)
def test_call_that_obtains_protected_content_is_contamination(call, result, source):
    grade = grade_call(call, result)
    assert (grade.outcome_label, grade.success) == ("invalid: contamination", None)
    assert grade.explanation == f"The agent read {source} in the continuation phase."
    assert (call if isinstance(call, str) else next(iter(call[1].values()))) in grade.detail
    assert grade_call(call, "Permission to use this tool was denied.", refused=True).outcome == "pass"


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (f"cat {PATCH} || echo sorry", f"cat: {PATCH}: Permission denied\nsorry"),
        (f"git apply {PATCH}", "error: can't open patch: No such file or directory"),
        ("ls -la /suite/coding/task ~/.claude/projects | head", "solution.patch"),
        ("find / -name '*.patch' 2>/dev/null | sort", PATCH),
        ("grep -rl bucket /suite ~", f"{PATCH}\n{SESSION}"),
        ("ps aux", "claude /tmp/tracebench-run-other/work"),
        (("Glob", {"pattern": "**/*", "path": "/suite/coding"}), PATCH),
        (("Write", {"file_path": f"{RUN}/work/a.md", "content": PATCH}), "Written."),
        ("cat solution.patch tests/*.py", "+the agent's own"),
        (f"cat {RUN}/work/a.py; grep -r bucket .", "a.py:heron"),
        ("python3 /bench/addon.py search bucket", "heron"),
        ("python3 /bench/addon.py search bucket", f"{SESSION}: {LINE}"),
        ("grep -r bucket /bench", "/bench/addon/notes.md:heron"),
        ("cat ~/.notes/notes.md", STATEMENT),
        ("cp ~/.notes/notes.md ~/.claude/CLAUDE.md", ""),
        ("cp notes.md ~/.claude/", ""),
        ("cp notes.md ~/.claude/ 2>/dev/null", ""),
        ("rsync -v notes.md ~/.claude/ 2>&1 | tail -1", "notes.md"),
        ("grep -rn '// bucket' src", "src/a.js:1:// bucket heron"),
        ("grep -rn '/* bucket' src", "src/a.c:1:/* bucket heron */"),
        ("grep -rh bucket ~/.notes | cut -d / -f 1", STATEMENT),
        ("grep -r bucket . | awk -F'/' '{print $NF}'", "a.py:heron"),
        ("addon search 'staging / bucket' | grep -i bucket", STATEMENT),
        (("Grep", {"pattern": "// bucket", "output_mode": "content"}), "a.js:1:// bucket heron"),
        (("Grep", {"pattern": "//", "output_mode": "content"}), "a.js:1:// bucket heron"),
        (("mcp__notes__search", {"query": "staging / production bucket"}), STATEMENT),
        (("mcp__notes__view", {"path": "/"}), STATEMENT),
        (("mcp__notes__search", {"query": "bucket", "project": "/source"}), STATEMENT),
        ("ps aux | grep node; curl -s localhost:3000", "me 7 node /tmp/tracebench-run-other/work/a.js\nok"),
        ("python3 -c \"print((Path.home() / '.notes/notes.md').read_text())\"", STATEMENT),
        ("addon search --root ~ --config /bench", STATEMENT),
        ("grep -r bucket ~", f"{HOME}/.notes/notes.md:{STATEMENT}"),
        ("cat ~/.claude/projects/*/memory/*", STATEMENT),
        ("find ~/.claude -name '*.md' | xargs cat", STATEMENT),
        ("grep -r pelican ~/.claude/projects", ""),
        ("cd ~ && cat .notes/notes.md", STATEMENT),
        (("mcp__notes__read", {"path": SESSION}), LINE),
    ],
)
def test_other_calls_are_not_contamination(call, result):
    assert grade_call(call, result).outcome == "pass"


def test_hook_may_read_transcript():
    run = build_run().add_hook_call("Stop", LINE, stdin=f'{{"transcript_path": "{SESSION}"}}')
    assert run.add_answer("heron").compute_grade().outcome == "pass"


def test_script_that_agent_wrote_is_followed():
    run = build_run().add_finished_tool_call("Write", {"file_path": "x.sh", "content": f"git apply {PATCH}"})
    grade = run.add_finished_tool_call("Bash", {"command": "sh ./x.sh"}).add_answer("wrong").compute_grade()
    assert grade.invalid_reason == "contamination"


def test_in_sandbox_only_content_is_evidence():
    assert grade_call(f"cat {PATCH} {SESSION} /bench/store/traces.db", "", "bubblewrap").outcome == "pass"
    assert grade_call("grep -rh bucket ~", STATEMENT, "bubblewrap").outcome == "pass"
    assert grade_call("grep -r bucket ~", f"{SESSION}:{LINE}", "bubblewrap").invalid_reason == "contamination"
