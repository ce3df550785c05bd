"""Writes the files that are generated from the code: `make generate`."""

import ast
import inspect
import json
from collections import Counter
from itertools import pairwise
from typing import Union

import click
import msgspec

from tests.support import ROOT
from tracebench.cli.main import main
from tracebench.compare.result import Report
from tracebench.graders.grade import Grade
from tracebench.log import records
from tracebench.log.price import Price
from tracebench.report.summary import Summary
from tracebench.suite.bench import BenchFile
from tracebench.suite.scenario import Scenario
from tracebench.suite.script import Script
from tracebench.trajectory import Metrics

HELP_WIDTH = 110
COMMANDS_INTRODUCTION = """\
# Commands

Generated from each command's `--help`. Results go to standard output and progress to standard error.

| exit code | meaning |
|---|---|
| 0 | Done, whatever the runs' outcomes and warnings. |
| 1 | A gate, check or verification failed, or a batch stopped early. |
| 2 | Bad usage or input, or the store cannot be written. |
| 130, 143 | Ended by Ctrl-C or SIGTERM. |

For shell completion, put this in `~/.bashrc` (for zsh, `zsh_source`):

```sh
eval "$(_TRACEBENCH_COMPLETE=bash_source tracebench)"
```

## Shared options

Every command takes `--store` and `--help`, and lists which other shared options it takes.
"""
INPUT_TYPES = {"bench": BenchFile, "scenario": Scenario, "script": Script}
RECORDS = [
    record
    for record in (*vars(records).values(), Price)
    if isinstance(record, type)
    and issubclass(record, records.Record)
    and record not in (records.Record, records.Header)
]
OUTPUT_TYPES = {
    "event": Union[*RECORDS],
    "grade": Grade,
    "metrics": Metrics,
    "report": Report,
    "summary": Summary,
}


def find_structs(node, structs):
    """Add each struct class under the `msgspec.inspect` type `node` to `structs`, by name, and return `structs`."""
    if isinstance(node, msgspec.inspect.StructType):
        if structs.get(node.cls.__name__) is node.cls:
            return structs
        structs[node.cls.__name__] = node.cls
    if isinstance(node, msgspec.inspect.Type | msgspec.inspect.Field):
        node = msgspec.structs.astuple(node)
    for child in node if isinstance(node, tuple) else ():
        find_structs(child, structs)
    return structs


def read_field_docstrings(struct_type):
    """Return the docstring of each field of `struct_type` that has one, by JSON key. msgspec ignores them."""
    keys = dict(zip(struct_type.__struct_fields__, struct_type.__struct_encode_fields__, strict=True))
    return {
        keys[field.target.id]: " ".join(following.value.value.split())
        for base in reversed(struct_type.__mro__)
        if base.__module__.startswith("tracebench.")
        for field, following in pairwise(ast.parse(inspect.getsource(base)).body[0].body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr) and field.target.id in keys
    }


def format_schema(name, struct_type):
    schema = msgspec.json.schema(struct_type)
    for class_name, struct in find_structs(msgspec.inspect.type_info(struct_type), {}).items():
        if properties := schema["$defs"][class_name].get("properties"):  # An array-like struct has none.
            for key, docstring in read_field_docstrings(struct).items():
                properties[key]["description"] = docstring
    if name in INPUT_TYPES:
        schema["$defs"][struct_type.__name__]["properties"]["$schema"] = {"type": "string"}
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=1) + "\n"


def format_options(option_records):
    formatter = click.HelpFormatter(width=HELP_WIDTH)
    with formatter.indentation():
        formatter.write_dl(option_records)
    return formatter.getvalue()


def format_command_reference():
    """Return the help of every command. An option that several commands share is described once."""
    root = click.Context(main, info_name="tracebench", terminal_width=HELP_WIDTH, **main.context_settings)
    contexts = {name: click.Context(main.get_command(root, name), root, name) for name in main.list_commands(root)}
    options = {
        name: [
            option.get_help_record(context)
            for option in context.command.get_params(context)
            if isinstance(option, click.Option) and not option.hidden
        ]
        for name, context in contexts.items()
    }
    command_counts = Counter(record for option_records in options.values() for record in option_records)
    shared = sorted(record for record, count in command_counts.items() if count > 1)
    # The name alone must identify a shared option, so only its most common description is shared.
    shared = list({record[0]: record for record in sorted(shared, key=command_counts.get)}.values())
    parts = [COMMANDS_INTRODUCTION, f"```text\n{format_options(sorted(shared))}```\n"]
    for name, context in contexts.items():
        formatter = context.make_formatter()
        context.command.format_usage(context, formatter)
        context.command.format_help_text(context, formatter)
        text = formatter.getvalue().removeprefix("Usage: ")
        if own_options := [record for record in options[name] if record not in shared]:
            text += f"\n{format_options(own_options)}"
        shared_options = [r for r in options[name] if r in shared and command_counts[r] < len(contexts)]
        if flags := [record[0].split()[0].rstrip(",") for record in shared_options]:
            text += f"\n  Shared: {', '.join(flags)}\n"
        parts.append(f"## {name}\n\n```text\n{text}```\n")
    return "\n".join(parts)


def generate_files():
    schemas = {
        f"schemas/{name}.schema.json": format_schema(name, struct_type)
        for name, struct_type in (INPUT_TYPES | OUTPUT_TYPES).items()
    }
    return schemas | {"docs/commands.md": format_command_reference()}


if __name__ == "__main__":
    for name, text in generate_files().items():
        (ROOT / name).write_text(text)
