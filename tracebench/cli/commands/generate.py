import os
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from tracebench.cli.output import print_stderr, print_stdout
from tracebench.errors import TracebenchError
from tracebench.text import format_count, format_one_line
lazy from tracebench.cli.progress import InterruptEvent
lazy from tracebench.generate.generator import Generator, Settings
lazy from tracebench.generate.git_history import Commit, History
lazy from tracebench.generate.output import CommitResult, OutputDirectory
lazy from tracebench.record.isolation import find_machine_problem
lazy from tracebench.runtime.tempdir import lock_directory


@click.command()
@click.argument("repository", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--test-command", required=True, metavar="COMMAND", help="Runs the tests from the repository's root.")
@click.option(
    "-o",
    "--output",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="scenarios",
    metavar="DIR",
    help="Default: scenarios.",
)
@click.option("--count", type=click.IntRange(1), default=20, metavar="N", help="Stop at N scenarios. Default: 20.")
@click.option("--since", metavar="DATE|REVISION", help="Use only later commits.")
@click.option("--prepare", multiple=True, metavar="COMMAND", help="Installs dependencies in every run. Repeatable.")
@click.option("--junit", metavar="PATH", help="The JUnit XML that COMMAND writes. Optional for pytest and node --test.")
@click.option("--test-paths", multiple=True, metavar="GLOB", help="The test files. Default: by name. Repeatable.")
@click.option(
    "--max-lines",
    "max_line_count",
    type=click.IntRange(1),
    default=400,
    metavar="N",
    help="Reject a commit that changes more source lines. Default: 400.",
)
@click.option(
    "-n",
    "--repetitions",
    type=click.IntRange(2, 100),
    default=3,
    metavar="N",
    help="Test runs before and after each commit. Default: 3.",
)
@click.option(
    "--timeout",
    "timeout_seconds",
    type=click.IntRange(1, 10**7),
    default=600,
    metavar="SECONDS",
    help="The timeout of COMMAND. Default: 600.",
)
@click.option("--retry", is_flag=True, help="Examine rejected commits again.")
@click.option(
    "-j", "--jobs", type=click.IntRange(1, 256), metavar="N", help="Concurrent commits. Default: one per CPU."
)
def command(
    repository: Path,
    test_command: str,
    output_directory: Path,
    count: int,
    since: str | None,
    prepare: Sequence[str],
    junit: str | None,
    test_paths: Sequence[str],
    max_line_count: int,
    repetitions: int,
    timeout_seconds: int,
    retry: bool,
    jobs: int | None,
) -> None:
    """Write coding scenarios from the history of a git repository, with no model.

    A commit becomes a scenario if its tests fail before it and pass after it. Run the command again to resume. Exits 1
    if DIR has no generated scenario in the end.

    \b
    Example:
      tracebench generate ~/src/shop --test-command "python3 -m pytest" -o scenarios
    """
    settings = Settings(
        test_command=test_command,
        junit=junit,
        prepare=prepare,
        test_paths=test_paths,
        repetitions=repetitions,
        max_line_count=max_line_count,
        timeout_seconds=timeout_seconds,
    )
    history = History(repository, test_paths)
    commit_ids = history.list_commit_ids(since)
    if output_directory.resolve() == history.directory:
        raise TracebenchError(f"--output: {output_directory} is the repository's root. Use a directory of its own.")
    output_directory.mkdir(parents=True, exist_ok=True)
    try:
        click.get_current_context().with_resource(lock_directory(output_directory.resolve()))
    except BlockingIOError as error:
        raise TracebenchError(f"{output_directory}: another `tracebench generate` is writing to it.") from error
    output = OutputDirectory(output_directory.resolve())
    if retry:
        output.results = {commit_id: result for commit_id, result in output.results.items() if result.scenario}
    interrupt = InterruptEvent()
    generator = Generator(history, settings, output, interrupt)
    if problem := find_machine_problem():
        print_stderr(f"WARNING: the tests run without a sandbox, because {problem}")
    print_stderr(f"Examining up to {format_count(len(commit_ids), 'commit')}, newest first.")

    def print_progress(commit: Commit, result: CommitResult) -> None:
        status = "KEPT" if result.scenario else "REJECTED"
        explanation = ": ".join(filter(None, [result.reason, result.detail]))
        subject = format_one_line(commit.subject, 50)
        line = f"[{len(output.list_accepted())}/{count}] {status} {commit.id[:8]} {subject} ({explanation})"
        print_stderr(format_one_line(line, 400))

    try:
        with interrupt.handle_signals(raise_exit=True):
            generator.generate_scenarios(commit_ids, count, jobs or os.process_cpu_count() or 1, print_progress)
    except SystemExit:
        print_stderr("Interrupted. Run the same command again to resume.")
        raise
    _print_summary(output, output_directory)


def _print_summary(output: OutputDirectory, directory: Path) -> None:
    """Print the yield of `output`, which the user named `directory`. Exit 1 if it has no scenario."""
    accepted = output.list_accepted()
    commit_count = format_count(len(output.results), "commit")
    print_stdout(f"{format_count(len(accepted), 'scenario')} in {directory}, from {commit_count} examined.")
    if reason_counts := Counter(result.reason for result in output.results.values() if result.reason):
        print_stdout(f"\nRejected, as listed in {directory / output.results_path.name}:")
        for reason, count in reason_counts.most_common():
            print_stdout(f"{count:>6,}  {reason}")
    if flagged := [result for result in accepted if result.flags]:
        print_stdout("\nFlagged. Edit the prompt, or delete the file:")
        for result in flagged:
            print_stdout("  " + format_one_line(f"{directory / f'{result.scenario}.json'}: {'; '.join(result.flags)}"))
    if not accepted:
        print_stdout("\nIf tests should have failed before a commit, they may import an installed copy of the project.")
        raise SystemExit(1)
    print_stdout(
        f"\nAdd the directory to a bench's `scenarios`. To lint it:\n  tracebench check {shlex.quote(str(directory))}"
    )
