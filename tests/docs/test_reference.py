"""The manual and the help agree with the code."""

import json
import re
import shlex
import subprocess
import sys
from itertools import takewhile

import click
import pytest

from tests.docs.pages import PAGES, find_code_blocks, read_prose
from tests.generate import generate_files
from tests.support import ROOT
from tracebench.cli.main import main
from tracebench.suite.bench import BenchFile
from tracebench.suite.scenario import Limits, Scenario

# Click caches a command's help option, so every context needs the same `help_option_names`.
ROOT_CONTEXT = click.Context(main, **main.context_settings)
COMMANDS = {name: main.get_command(ROOT_CONTEXT, name) for name in main.list_commands(ROOT_CONTEXT)}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def test_generated_files_are_current():
    stale = [name for name, text in generate_files().items() if (ROOT / name).read_text() != text]
    assert not stale, "run `make generate`"


def test_schema_describes_inherited_and_renamed_keys():
    files = generate_files()
    bench, scenario = (json.loads(files[f"schemas/{name}.schema.json"])["$defs"] for name in ("bench", "scenario"))
    assert bench["BenchFile"]["properties"]["plugins"]["description"] == "Plugin directories."
    assert "rename" in scenario["Expectations"]["properties"]["expectedChangedFiles"]["description"]


@pytest.mark.parametrize("name", COMMANDS)
def test_command_reference_lists_each_option(name):
    text = (ROOT / "docs/commands.md").read_text()
    section = text.partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    flags = {*re.findall(r"--?[\w-]+", section), "--store"}
    options = [option for option in COMMANDS[name].params if isinstance(option, click.Option)]
    assert [option.name for option in options if flags.isdisjoint(option.opts)] == []


def assert_accepted(line):
    """Assert that the command, options and choices in `line` exist. Its files need not."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    argv = list(takewhile(lambda token: token[0] not in lexer.punctuation_chars, lexer))
    command = COMMANDS[argv[1]]
    values, extra, _ = command.make_parser(click.Context(command, ROOT_CONTEXT)).parse_args(argv[2:])
    assert not extra, line
    for option in command.params:
        if isinstance(option.type, click.Choice) and isinstance(values.get(option.name), str):
            assert values[option.name] in option.type.choices, line


def find_invocations(text):
    return re.findall(r"(?:^\s*|\$ |\$\(|[|&] )(tracebench [a-z].*)", text.replace("\\\n", " "), re.MULTILINE)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_has_valid_example(name):
    examples = find_invocations(COMMANDS[name].help.partition("Example")[2])
    assert any(line.split()[1] == name for line in examples)
    for line in examples:
        assert_accepted(line)


@each_page
def test_documented_commands_parse(page):
    for block in find_code_blocks(page, "sh", "console"):
        for line in find_invocations(block.text):
            assert_accepted(line)


@each_page
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.+)", read_prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], path


def test_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.+\]\(docs/(.+?)\)", (ROOT / "README.md").read_text(), re.MULTILINE))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize(
    ("page", "struct_type"), [("benches", BenchFile), ("scenarios", Scenario), ("scenarios", Limits)]
)
def test_each_key_is_documented(page, struct_type):
    named = set(re.findall(r"`(\w+)`", read_prose(ROOT / f"docs/{page}.md")))
    assert set(struct_type.__struct_encode_fields__) <= named


def test_help_imports_no_library_but_click():
    script = "import sys; before = {*sys.modules}\nfrom tracebench.cli.main import main\n"
    script += "main(['--help'], standalone_mode=False); print(*{*sys.modules} - before, file=sys.stderr)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr.split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"click", "tracebench"}


def test_pytest_plugin_imports_nothing_when_unused(tmp_path):
    (tmp_path / "test_it.py").write_text("import sys\ndef test_it(): assert 'msgspec' not in sys.modules")
    assert subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("typed", "offered"), [("rep", "report"), ("run --reh", "--rehearse"), ("report --format h", "html")]
)
def test_shell_completion(cli, typed, offered):
    variables = {"COMP_WORDS": f"tracebench {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert cli(env=variables | {"_TRACEBENCH_COMPLETE": "bash_complete"}).stdout == f"plain,{offered}\n"
