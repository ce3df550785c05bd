"""Discovery of clients, with the example plugin installed as a separate distribution."""

import shutil
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
import tomli_w

from tests.recording import write_files
from tracebench.plugins import CLIENT_NAMESPACE, get_client_package, list_clients
from tracebench.testing.driver_contract import DriverContract
from tracebench.testing.parser_contract import ParserContract

EXAMPLE_PLUGIN = Path(__file__).with_name("example_plugin")
BUILTIN_CLIENTS = [client for client in list_clients() if get_client_package(client).startswith(CLIENT_NAMESPACE)]


def install_distribution(directory, name, entry_points):
    """Write the metadata that an installer writes for the distribution `name`."""
    lines = "".join(f"{client} = {package}\n" for client, package in entry_points.items())
    files = {"METADATA": f"Name: {name}\nVersion: 1.0\n", "entry_points.txt": f"[tracebench.clients]\n{lines}"}
    write_files(directory / f"{name}-1.0.dist-info", files)


@pytest.fixture
def packages(tmp_path, cli):
    """A directory on the import path of `cli`, with the example plugin installed in it."""
    directory = tmp_path / "packages"
    shutil.copytree(EXAMPLE_PLUGIN / "echo_client", directory / "echo_client")
    project = tomllib.loads((EXAMPLE_PLUGIN / "pyproject.toml").read_text())["project"]
    install_distribution(directory, "echo_client", project["entry-points"]["tracebench.clients"])
    cli.env |= {"PYTHONPATH": str(directory), "PYTHONDONTWRITEBYTECODE": "1"}
    return directory


def run_bench(cli, client="echo", *, exit_code=0, **arm):
    scenario = {"id": "task", "continuation_prompt": "Hi.", "expected_facts": [{"id": "a", "match_any": ["fact"]}]}
    bench = {"scenarios": ["task.json"], "repetitions": 1, "arms": {"arm": {"client": client, **arm}}}
    write_files(cli.directory, {"task.json": scenario | {"clients": [client]}, "bench.toml": tomli_w.dumps(bench)})
    return cli("run", "bench.toml", "--yes", exit_code=exit_code)


def test_builtin_clients_are_discovered():
    assert {"agy", "claude", "codex", "cursor", "gemini", "generic"} <= set(BUILTIN_CLIENTS)


@pytest.mark.parametrize("client", BUILTIN_CLIENTS)
@pytest.mark.parametrize(
    ("module_name", "contract"), [("test_driver_contract", DriverContract), ("test_parser_contract", ParserContract)]
)
def test_every_builtin_client_runs_contract_tests(client, module_name, contract):
    members = vars(import_module(f"tests.clients.{client}.{module_name}"))
    (test_class,) = (member for name, member in members.items() if name.startswith("Test"))
    assert issubclass(test_class, contract)
    assert test_class.client == client


def test_builtin_lookup_does_not_import_package_metadata(cli, packages):
    program = "import sys, tracebench.plugins as p; p.get_client_package('codex'); print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", program], env=cli.env, capture_output=True, text=True, check=True)
    assert "tracebench.plugins" in process.stdout.split()
    assert "importlib.metadata" not in process.stdout.split()


def test_installed_client_passes_contract_tests(cli, packages):
    shutil.copy(EXAMPLE_PLUGIN / "contract_tests.py", cli.directory)
    argv = [sys.executable, "-m", "pytest", "-rp", "contract_tests.py"]
    process = subprocess.run(argv, cwd=cli.directory, env=cli.env, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    assert "PASSED contract_tests.py::TestEchoDriver::test_tokens_are_exact_or_none" in process.stdout
    assert "PASSED contract_tests.py::TestEchoParser::test_stream_gives_answer_tokens_and_tool_call" in process.stdout


def test_contract_tests_fail_for_wrong_token_count(cli, packages):
    parser_file = packages / "echo_client/parser.py"
    parser_file.write_text(parser_file.read_text().replace("usage.output_tokens", "usage.input_tokens"))
    shutil.copy(EXAMPLE_PLUGIN / "contract_tests.py", cli.directory)
    argv = [sys.executable, "-m", "pytest", "contract_tests.py", "-k", "tokens_are_exact"]
    process = subprocess.run(argv, cwd=cli.directory, env=cli.env, capture_output=True, text=True)
    assert "assert [200, 0, 0, 200] == [200, 0, 0, 14]" in process.stdout


def test_installed_client_is_graded_again_after_its_parser_changes(cli, packages):
    run_bench(cli)
    assert [grade["outcome"] for grade in cli.json("runs")] == ["pass"]
    parser_file = packages / "echo_client/parser.py"
    parser_file.write_text(parser_file.read_text().replace("answer = line.answer", 'answer = "Nothing."'))
    assert [grade["outcome"] for grade in cli.json("runs")] == ["fail"]


def test_run_is_invalid_only_while_plugin_is_uninstalled(cli, packages):
    run_bench(cli)
    (grade,) = cli.json("runs", env={"PYTHONPATH": ""})
    assert (grade["outcome"], grade["invalid_reason"]) == ("invalid", "parsing")
    assert 'Unknown client "echo"' in grade["detail"]
    assert [grade["outcome"] for grade in cli.json("runs")] == ["pass"]


def test_unknown_client_error_suggests_installed_client(cli, packages):
    assert 'Did you mean "echo"?' in run_bench(cli, "ecko", exit_code=2).stderr


@pytest.mark.parametrize(
    ("module", "source", "expected_message"),
    [
        ("driver", "import missing_library", "importing echo_client.driver raised ModuleNotFoundError"),
        ("driver", "def", "importing echo_client.driver raised SyntaxError"),
        ("driver", "", "echo_client.driver.DRIVER is None, expected an instance of"),
        ("driver", "from tracebench.clients.generic.driver import DRIVER", "DRIVER.name is 'generic', expected 'echo'"),
        ("parser", "import missing_library", "importing echo_client.parser raised ModuleNotFoundError"),
        ("parser", "", "PARSER"),
    ],
)
def test_broken_plugin_is_reported_before_any_run_and_affects_no_other_client(
    cli, packages, module, source, expected_message
):
    (packages / "echo_client" / f"{module}.py").write_text(source)
    assert expected_message in run_bench(cli, exit_code=2).stderr
    assert not cli.store.exists()
    assert "PASS" in run_bench(cli, "generic", command=["echo", "fact"]).stderr


@pytest.mark.parametrize(
    ("entry_points", "expected_message"),
    [
        ({"claude": "other"}, 'client "claude" is already provided by tracebench.clients.claude'),
        ({"echo": "other"}, 'client "echo" is already provided by'),
        ({"other": "other.driver:DRIVER"}, "expected the name of a package"),
    ],
)
def test_invalid_entry_point_is_reported(cli, packages, entry_points, expected_message):
    install_distribution(packages, "other", entry_points)
    assert expected_message in run_bench(cli, exit_code=2).stderr
