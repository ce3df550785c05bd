import re
import shutil

import grimp
import pytest

from tests.graders.runs import BUCKET_SCENARIO, RunBuilder
from tests.support import ROOT
from tracebench.grading.fingerprint import GRADING_MODULES, code_digest, read_sources
from tracebench.log.store import Store


@pytest.fixture
def count_regraded_runs(cli, tmp_path):
    """Return a function that appends a line to a file of a copy of the package, and regrades one Claude run with it."""
    package = tmp_path / "source" / "tracebench"
    shutil.copytree(ROOT / "tracebench", package, ignore=shutil.ignore_patterns("__pycache__"))
    cli.env["PYTHONPATH"] = str(package.parent)
    with Store(cli.store, create=True) as store:
        store.add_chain(RunBuilder(BUCKET_SCENARIO, watched=False).add_answer("heron").build_events())

    def count_after_edit(path, line="# changed\n"):
        (package / path).write_text((package / path).read_text() + line)
        return int(re.search(r"(\d+) replayed", cli("grade").stderr)[1])

    assert count_after_edit("__init__.py") == 1
    return count_after_edit


def test_edit_to_grading_source_invalidates_cached_grades(count_regraded_runs):
    assert count_regraded_runs("graders/matching.py") == 1
    assert count_regraded_runs("clients/claude/parser/stream.py") == 1
    assert count_regraded_runs("clients/claude/driver.py") == 0
    assert count_regraded_runs("clients/codex/parser/stream.py") == 0
    assert count_regraded_runs("cli/main.py") == 0


def test_edit_to_imported_parser_of_another_client_invalidates_cached_grades(count_regraded_runs):
    assert count_regraded_runs("clients/claude/parser/stream.py", "import tracebench.clients.codex.parser\n") == 1
    assert count_regraded_runs("clients/codex/parser/stream.py") == 1


def test_fingerprint_covers_every_module_that_grading_imports():
    graph = grimp.build_graph("tracebench", cache_dir=None)
    imported = graph.find_upstream_modules("tracebench.graders", as_package=True)
    for parser in graph.find_matching_modules("tracebench.clients.*.parser"):
        imported |= graph.find_upstream_modules(parser, as_package=bool(graph.find_children(parser)))
    covered = tuple(f"{name}." for name in (*GRADING_MODULES, "tracebench.clients"))
    assert "tracebench.trajectory" in imported
    assert {name for name in imported if not f"{name}.".startswith(covered)} == set()


def test_missing_module_raises():
    with pytest.raises(ModuleNotFoundError, match=r"tracebench\.moved"):
        read_sources("tracebench.moved")


def test_client_that_is_not_installed_has_a_digest():
    assert code_digest("not-installed") != code_digest("generic")
