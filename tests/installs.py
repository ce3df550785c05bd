"""tracebench installed as a user would, in a clean environment outside the checkout: `make test-installs`."""

import json
import subprocess
import sys

import pytest

from tests.support import BIN, ROOT, TOOLS, Cli, create_clean_environment

SUITES = 'scenarios = ["builtin:memory", "builtin:coding"]\n[arms.agent]\nallow = ["git apply"]\n'
SOLVER = {"continuation": [{"shell": "git apply {solution}"}, {"text": "Done."}]}


def run_command(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def build_wheel(directory):
    run_command(BIN / "pip", "wheel", "--no-deps", "--wheel-dir", directory, ROOT)
    return next(directory.glob("*.whl")).as_uri()


def create_git_url(directory):
    """Return the URL of a new repository in `directory` that holds the working tree, uncommitted changes included."""
    run_command("git", "init", "--bare", directory)
    git = (
        "git",
        "--git-dir",
        directory,
        "--work-tree",
        ROOT,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.org",
    )
    run_command(*git, "add", "--all")
    run_command(*git, "commit", "--message", "As it stands")
    return f"git+file://localhost{directory}"  # Older pips want a host.


@pytest.mark.timeout(480)
@pytest.mark.parametrize("source", [build_wheel, create_git_url])
def test_installed_package_behaves_like_checkout(tmp_path, source):
    programs, directory = tmp_path / "venv/bin", tmp_path / "elsewhere"
    run_command(sys.executable, "-m", "venv", programs.parent)
    run_command(programs / "pip", "install", f"tracebench[claude] @ {source(tmp_path / 'source')}")
    env = create_clean_environment(directory) | {"PATH": f"{programs}:{TOOLS}:/usr/bin:/bin"}

    def run_tracebench(*arguments):
        return run_command(programs / "tracebench", *arguments, cwd=directory, env=env)

    def list_runs():
        return json.loads(run_tracebench("runs", "--json"))

    assert "hooks passed 100% against 0% for native" in run_tracebench("demo")
    assert "<svg" in run_tracebench("report", "--format", "html")

    run_tracebench("init")
    run_tracebench("check")
    run_tracebench("run", "--rehearse", "-n", "1")
    assert {grade["arm"]: grade["outcome"] for grade in list_runs()} == {"native": "fail", "addon": "pass"}

    (directory / "suites.toml").write_text(SUITES)
    (directory / "solver.json").write_text(json.dumps(SOLVER))
    coding = json.loads(min(ROOT.glob("scenarios/coding/*.json")).read_text())["id"]
    batch = "run", directory / "suites.toml", "--rehearse", "--script", directory / "solver.json", "-n", "1"
    batch += "--scenario", coding, "--scenario", "negative-control"
    run_tracebench(*map(str, batch))
    checkout = Cli(tmp_path / "checkout")
    checkout(*batch)

    def summarize_grades(grades):
        return {
            grade["scenario"]: (grade["outcome"], grade["stamp"]["revision"], grade["scenario_digest"])
            for grade in grades
        }

    assert summarize_grades(list_runs()) == summarize_grades(checkout.json("runs"))
    assert summarize_grades(list_runs())[coding][0] == "pass"
