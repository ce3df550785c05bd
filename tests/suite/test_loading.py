import json
import pickle

import pytest

from tracebench.errors import ConfigError, TracebenchError
from tracebench.suite import files, patterns
from tracebench.suite.bench import Arm
from tracebench.suite.bench_loader import load_bench, require_variables
from tracebench.suite.placeholders import expand_placeholders
from tracebench.suite.scenario_loader import load_tasks

SCENARIO = {"id": "s", "continuation_prompt": "Which café?"}
BENCH = 'scenarios = ["s.json"]\n'
GOALS = "# Suite\n\nDropped.\n\n## First\n\nDo one.\n### Detail\n\n## Second\nDo two.\n"
EXPECTATIONS = {"suite": "mix", "scenarios": [{"id": "a", "exactChangedFiles": True}, {"id": "b", "title": "Other"}]}


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(content, indent=1, ensure_ascii=False) if isinstance(content, dict) else content
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    write_content("s.json", SCENARIO)
    return write_content


def get_error_message(load, *arguments):
    with pytest.raises(TracebenchError) as error_info:
        load(*arguments)
    return str(error_info.value)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"expected_facts": [{"id": "a", "match_anny": ["x"]}]},
            'expected_facts[0]: unknown key "match_anny". Did you mean "match_any"?',
        ),
        ({"expected_facts": [{"id": "a", "match_any": [" "]}]}, "expected_facts[0].match_any[0]: must not be empty"),
        (
            {"expected_facts": [{"id": "a", "match_any": ["x"]}] * 2},
            'expected_facts: "a" must be unique, but occurs 2 times',
        ),
        ({"validators": [{"name": "t", "command": "make test"}]}, "validators[0].command: expected a list, not"),
        ({"repository": {"revision": "HEAD"}}, 'repository: the key "path" is missing'),
        ({"Limits": {}}, 'unknown key "Limits". Did you mean "limits"?'),
        ({"limits": {"timeout_seconds": 0}}, "limits.timeout_seconds: 0 is less than or equal to the minimum of 0"),
        ({"limits": {"max_turns": "3"}}, 'limits.max_turns: expected an integer, not "3"'),
        (
            {"limits": {"max_turns": 1}, "setup_messages": [{"prompt": "x"}] * 2},
            "limits.max_turns: is 1, but the setup",
        ),
        ({"continuation_prompt": None}, "continuation_prompt: set exactly one"),
        ({"continuation_messages": [{"prompt": "x"}]}, "continuation_prompt: set exactly one"),
        ({"expectations": {"requiredCommands": ["("]}}, 'expectations.requiredCommands[0]: "(" is not a regular'),
        ({"expectations": {"forbiddenChangedFiles": ["a\\b.py"]}}, 'expectations.forbiddenChangedFiles: "a\\b.py"'),
        ({"expectations": {"forbiddenChangedFiles": ["b.py "]}}, 'expectations.forbiddenChangedFiles: "b.py "'),
        ({"hidden_files": {"a/../../x": "s.json"}}, 'hidden_files: "../x" is outside the work tree'),
        ({"hidden_files": {"x": "absent.py"}}, "hidden_files: "),
        ({"files": [{"path": "/etc/x"}]}, 'files: "/etc/x" is outside the work tree'),
        ({"clients": ["Claude"]}, 'clients: unknown client "Claude". Did you mean "claude"?'),
        ({"allow": ["git 'log"]}, "allow: `git 'log` is not a valid command prefix"),
        ({"schema_version": 2}, "schema_version: unknown value 2"),
    ],
)
def test_invalid_scenario_error_names_file_key_and_cause(write_file, keys, message):
    path = write_file("s.json", SCENARIO | keys)
    assert f"{path}: {message}" in get_error_message(load_tasks, [path])


def test_errors_of_all_files_are_reported_together(write_file, tmp_path):
    write_file("s.json", {"id": 3, "prompt": "x"})
    write_file("t.json", '{"id": "t",}')
    assert len(get_error_message(load_tasks, [tmp_path]).splitlines()) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (b'{\n"id": "caf\xe9"}', "line 2: not UTF-8"),
        ("{}".encode("utf-16"), "line 1: not UTF-8"),
        ("{}".encode("utf-16-le"), "contains NUL bytes"),
        (b'{"id": "a", "id": "b"}', 'duplicate key "id"'),
        (b'{\n // why\n "id": "a"}', "line 2, column 2: not valid JSON"),
        (b'{"id": "\\ud83d"}', "the escape '\\ud83d' is an unpaired surrogate"),
        (b'{"id": NaN}', "NaN is not a JSON value"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[" * 101 + b"]" * 101, "nested too deeply: the limit is 100 levels"),
        (b"[]", "expected a table of keys"),
        (b" " * (files.MAX_FILE_BYTES + 1), "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_error_names_cause(write_file, content, message):
    path = write_file("s.json", content)
    assert f"{path}: {message}" in get_error_message(load_tasks, [path])


@pytest.mark.parametrize(
    "transform", [lambda text: "\ufeff" + text, lambda text: text.replace("\n", "\r\n"), lambda text: f"\n\n{text}\n\n"]
)
def test_bom_crlf_and_blank_lines_do_not_change_loaded_bench(write_file, transform):
    texts = {
        "s.json": json.dumps(SCENARIO, indent=1),
        "goals.md": GOALS.partition("Dropped.\n\n")[2],
        "expectations.json": json.dumps(EXPECTATIONS, indent=1),
        "bench.toml": 'scenarios = ["."]\n[arms.a]\nlabel = """two\nlines"""\n',
    }
    clean = load_bench([write_file(name, text) for name, text in texts.items()][-1])
    assert load_bench([write_file(name, transform(text)) for name, text in texts.items()][-1]) == clean
    assert len(clean.tasks["a"]) == 3


def test_goals_pair_with_expectations_by_index(write_file):
    write_file("Expectations.JSON", EXPECTATIONS)
    first, second = (task.scenario for task in load_tasks([write_file("Goals.md", GOALS)]))
    heading, _, body = first.continuation_prompt.split("\n\n")
    assert (first.id, heading, body) == ("a", "# First", "Do one.\n### Detail")
    assert (first.expectations.exact_changed_files, second.expectations.exact_changed_files) == (True, False)
    assert "has 3 sections" in get_error_message(load_tasks, [write_file("Goals.md", GOALS + "## Third\n")])


def test_only_dot_repository_path_resolves_to_checkout_root(write_file, tmp_path):
    write_file(".git/HEAD", "")
    dot = write_file("suite/dot.json", SCENARIO | {"repository": {"path": "."}})
    sub = write_file("suite/sub.json", SCENARIO | {"id": "sub", "repository": {"path": "../app"}})
    assert [task.repository for task in load_tasks([dot, sub])] == [str(tmp_path), str(tmp_path / "app")]


def test_answer_key_includes_sibling_scenarios_but_not_unrelated_json(write_file):
    selected = write_file("suite/a.json", SCENARIO)
    key = [selected, write_file("suite/b.json", SCENARIO | {"solution": "b.patch"}), write_file("suite/b.patch", "x")]
    write_file("suite/hooks.json", {"hooks": {}})
    assert load_tasks([selected])[0].answer_key == list(map(str, key))


def test_integer_key_accepts_integral_float(write_file):
    assert (
        load_tasks([write_file("s.json", SCENARIO | {"limits": {"max_turns": 3.0}})])[0].scenario.limits.max_turns == 3
    )


def test_paths_are_normalized(write_file):
    path = write_file("s.json", SCENARIO | {"expectations": {"forbiddenChangedFiles": ["./a//b.py"]}})
    assert load_tasks([path])[0].scenario.expectations.forbidden_changed_files == ["a/b.py"]


def test_arm_keys_override_parent_keys_and_defaults(write_file):
    write_file("hooks.json", {"hooks": {}})
    text = """model = "top"
    env = {A = "top", B = "top"}
    native_memory = true
    [arms.parent]
    label = "Parent"
    hooks = "hooks.json"
    env = {B = "parent"}
    [arms.child]
    extends = "parent"
    native_memory = false
    """
    expected = Arm(
        model="top", scenarios=["s.json"], extends="parent", hooks="{bench}/hooks.json", env={"A": "top", "B": "parent"}
    )
    assert load_bench(write_file("bench.toml", BENCH + text)).arms["child"] == expected


def test_bench_overrides_only_explicit_limits_and_repository_keys(write_file, tmp_path):
    repository = {"path": "absent", "revision": "v1"}
    write_file("s.json", SCENARIO | {"limits": {"timeout_seconds": 5, "max_turns": 2}, "repository": repository})
    write_file("app/main.py", "")
    text = 'repository = "app"\nlimits = {timeout_seconds = 900}\n[arms.a]'
    (task,) = load_bench(write_file("bench.toml", BENCH + text)).tasks["a"]
    assert (task.scenario.limits.timeout_seconds, task.scenario.limits.max_turns) == (900, 2)
    assert (task.repository, task.scenario.repository.revision) == (str(tmp_path / "app"), "v1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", 'the key "arms" is missing'),
        ("[arms.a]\nhook = 'x'", 'arms.a: unknown key "hook". Did you mean "hooks"?'),
        ("[arms.a]\nhooks = 'absent.json'", "arms.a.hooks: "),
        ("[arms.a]\nplugins = ['absent']", "arms.a.plugins: "),
        ("[arms.a]\ninstall = ['make install']", "arms.a.install[0]: expected a list or a table of keys"),
        ("[arms.a]\ncontext = {command = ['x'], stdn = ''}", 'arms.a.context: unknown key "stdn"'),
        ("[arms.a]\nonly = 'hook'", 'arms.a.only: unknown value "hook". Did you mean "hooks"?'),
        ("[arms.a]\nscenarios = ['absent']", "arms.a.scenarios: absent: no such file or directory"),
        ("[arms.a]\nextends = 'b'\n[arms.b]\nextends = 'a'", "arms.b.extends: inheritance cycle"),
        ("baseline = 'nativ'\n[arms.native]", 'baseline: no arm "nativ". Did you mean "native"?'),
        ("client = 'codx'\n[arms.a]", 'client: unknown client "codx". Did you mean "codex"?'),
        ("smoke = ['t']\n[arms.a]", 'smoke: no scenario "t"'),
        ("repository = 'absent'\n[arms.a]", "repository.path: "),
        ("repetitions = 0\n[arms.a]", "repetitions: 0 is less than the minimum of 1"),
        ("[arms.a]\nallow = ['git \"log']", 'arms.a.allow: `git "log` is not a valid command prefix'),
        ("[arms.a]\npass_env = ['KEY=value']", 'arms.a.pass_env: "KEY=…": expected a variable name without a value'),
        pytest.param("[arms.a]\nsettings" + ".a" * 2000 + " = 1", "nested too deeply", id="deep"),
        ("model = sonnet", "Invalid value (at line 2, column 9)"),
    ],
)
def test_invalid_bench_error_names_file_key_and_cause(write_file, text, message):
    path = write_file("bench.toml", BENCH + text)
    assert f"{path}: {message}" in get_error_message(load_bench, path)


def test_unset_variable_is_error_only_for_arms_that_reference_it(write_file):
    bench = load_bench(write_file("bench.toml", BENCH + "[arms.a]\n[arms.b]\nenv = {KEY = '${NEVER_SET_KEY}'}"))
    require_variables(bench, ["a"])
    assert "arms.b.env: ${NEVER_SET_KEY} is not set" in get_error_message(require_variables, bench, ["b"])


def test_substituted_text_is_not_expanded_again():
    placeholders, environ = {"prompt": "${KEY} {home}", "home": "/run"}, {"KEY": "k", "HOME": "/user"}
    texts = ["{prompt}", "${KEY}/${HOME}", "${home} {other} $KEY $${KEY}"]
    assert expand_placeholders(Arm(args=texts), placeholders, environ).args == [
        "${KEY} {home}",
        "k//run",
        "${home} {other} $KEY ${KEY}",
    ]


def test_pattern_time_and_size_are_limited(monkeypatch):
    monkeypatch.setattr(patterns, "MATCH_TIMEOUT_SECONDS", 0.05)
    assert "took over" in get_error_message(patterns.search_pattern, r"^(a|a)+$", "a" * 60 + "!")
    assert "too large" in get_error_message(patterns.compile_pattern, "((a{999}){999}){999}")
    assert patterns.count_matches(r"^(?<word>[0-9a-f]{2}){2}$", "AB12\ncd34\nxyz", "im") == 2


def test_config_error_survives_pickling():
    error = pickle.loads(pickle.dumps(ConfigError("env", "A: invalid")))
    assert (error.key, error.message, str(error)) == ("env", "A: invalid", "env: A: invalid")
