"""`generate`, `init`, `power` and `run --playback`, each on a small and a large input."""

import subprocess
from functools import partial
from itertools import count

from tests.benchmarks.timing import measure_seconds, print_heading, print_ratio
from tests.recording import run_git, write_files

ROUNDS = 3
SCENARIO_COUNT = 3
# It costs almost nothing, so that the time is tracebench's own.
TEST_SCRIPT = """
cmp -s value tests/expected || failure='<failure/>'
echo "<testsuite><testcase name='value'>$failure</testcase></testsuite>" > report.xml
"""


def create_history(directory, rejected_count, test_file_count, function_count):
    """Write a repository whose `SCENARIO_COUNT` usable commits are older than `rejected_count` others."""

    def create_fix(number):
        source = "".join(f"def get_{index}(a):\n    return a + {index}\n\n" for index in range(function_count + number))
        return {"value": str(number), "tests/expected": str(number), "source.py": source}

    tests = {f"tests/test_{index}.py": f"assert {index}\n" for index in range(test_file_count)}
    changes = [{"check.sh": TEST_SCRIPT, **tests, **create_fix(0)}, *map(create_fix, range(1, SCENARIO_COUNT + 1))]
    changes += ({"other.py": f"VALUE = {index}\n"} for index in range(rejected_count))
    stream = ""
    for index, files in enumerate(changes):
        stream += f"commit refs/heads/main\ncommitter bench <bench@example.org> {index + 1} +0000\ndata 6\nChange\n"
        stream += "".join(f"M 644 inline {path}\ndata {len(text)}\n{text}\n" for path, text in files.items())
    directory.mkdir()
    run_git(directory, "init", "--initial-branch=main")
    subprocess.run(["git", "fast-import", "--quiet"], cwd=directory, input=stream.encode(), check=True)
    return directory


def measure_generate(cli):
    numbers = count()

    def generate_scenarios(repository):
        output = cli.directory / f"generated-{next(numbers)}"
        cli("generate", repository, "--test-command", "sh check.sh", "--junit", "report.xml", "-o", output)
        assert len(list(output.glob("*.json"))) == SCENARIO_COUNT

    sizes = {
        "small": (10, 10, 10),
        "2,000 rejected commits": (2000, 10, 10),
        "1,000 test files": (10, 1000, 10),
        "a source file of 9,000 lines": (10, 10, 3000),
    }
    repositories = {name: create_history(cli.directory / f"history-{name}", *size) for name, size in sizes.items()}
    times = measure_seconds({name: partial(generate_scenarios, path) for name, path in repositories.items()}, ROUNDS)
    for name in list(sizes)[1:]:
        print_ratio(f"generate, with {name}, beside a small repository", times[name], times["small"])


def measure_init(cli):
    numbers = count()

    def create_action(skill_count, file_count):
        skill = "---\nname: skill-{0}\ndescription: Does job {0}.\n---\nDo it.\n"
        files = {f"skills/skill-{index}/SKILL.md": skill.format(index) for index in range(skill_count)}
        files |= {f"node_modules/package-{index // 100}/{index}.js": "" for index in range(file_count)}
        plugin = write_files(cli.directory / f"plugin-{skill_count}", files | {".claude-plugin/plugin.json": {}})
        return lambda: cli("init", "--addon", plugin, cli.directory / f"initialized-{next(numbers)}")

    times = measure_seconds({"small": create_action(1, 0), "large": create_action(500, 10_000)}, ROUNDS)
    print_ratio("init, for a plugin of 500 skills and 10,000 files, beside one skill", times["large"], times["small"])


def measure_power(cli, small_store, large_store):
    actions = {
        "small": partial(cli, "power", "--store", small_store),
        "large": partial(cli, "power", "--store", large_store),
        "compare": partial(cli, "compare", "--store", large_store),
    }
    times = measure_seconds(actions, ROUNDS)
    print_ratio("power, on 1,000 runs, beside 40", times["large"], times["small"])
    print_ratio("power, on 1,000 runs, beside compare", times["large"], times["compare"])


def measure_playback(cli):
    """The real Claude Code reads files of 3,000 characters. Most of either time is the client's."""
    for call_count in (5, 100):
        files = {f"repository/{index}.txt": f"{index:4} " * 600 for index in range(call_count)}
        files["script.json"] = {"continuation": [*({"shell": f"cat {index}.txt"} for index in range(call_count))]}
        files["script.json"]["continuation"].append({"text": "Done."})
        scenario = {"id": "read", "repository": {"path": "repository"}, "continuation_prompt": "Read."}
        files["scenario.json"] = scenario | {"expected_facts": [{"id": "done", "match_any": ["Done"]}]}
        files["bench.toml"] = 'scenarios = ["scenario.json"]\n[arms.plain]\nallow = ["cat"]\n'
        directory = write_files(cli.directory / f"playback-{call_count}", files)
        run_bench = partial(cli, "run", directory, "-n", 1, "--store", directory / "traces.db")
        actions = {
            "rehearsal": partial(run_bench, "--rehearse", "--script", directory / "script.json", "--batch", "recorded"),
            "playback": partial(run_bench, "--playback", "recorded"),
        }
        times = measure_seconds(actions, 1)
        print_ratio(f"playback of {call_count} calls, beside their rehearsal", times["playback"], times["rehearsal"])


def measure_commands(cli, small_store, large_store):
    print_heading("Commands on small and large inputs")
    measure_generate(cli)
    measure_init(cli)
    measure_power(cli, small_store, large_store)
    measure_playback(cli)
