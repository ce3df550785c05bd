from typing import Any

import click
lazy import msgspec

from tracebench.cli.options import json_option, open_store
from tracebench.cli.output import print_json, print_stdout
from tracebench.text import format_one_line
lazy from tracebench.check.probe import load_probe, probe_arm, probe_server
lazy from tracebench.drivers.instrumentation import Endpoint
lazy from tracebench.parsers.probe import Probe
lazy from tracebench.suite.bench import McpRequest
lazy from tracebench.taps.relay import parse_http_url


@click.command()
@click.argument("argv", metavar="[-- COMMAND...]", nargs=-1)
@click.option("--url", help="The URL of an HTTP server, instead of a command.")
@click.option("--header", "headers", multiple=True, metavar="'NAME: VALUE'", help="Sent with --url; never recorded.")
@click.option("--arm", help="This arm's server, installed in a fresh work tree and home.")
@click.option(
    "--bench", default="bench.toml", show_default=True, type=click.Path(), help="The bench that defines --arm."
)
@click.option("--server", help="The server name, if the arm has several.")
@click.option("--show", metavar="ID", help="Print a stored probe again.")
@click.option("--tool", help="The tool to call. Default: the arm's `probe`, else none.")
@click.option("--arguments", metavar="JSON", help="The tool's arguments, as an object.")
@click.option(
    "-n", "--repeats", default=5, show_default=True, type=click.IntRange(0, 10_000), help="Calls after the first."
)
@click.option("--handshake", default="auto", show_default=True, type=click.Choice(["auto", "initialize", "discover"]))
@click.option("--document-pattern", metavar="REGEX", help="Matches once per document. Default: the arm's.")
@click.option(
    "--timeout", default=30, show_default=True, type=click.IntRange(1, 86_400), help="Timeout per step, in seconds."
)
@json_option
def command(
    argv: tuple[str, ...],
    url: str | None,
    headers: tuple[str, ...],
    arm: str | None,
    bench: str,
    server: str | None,
    show: str | None,
    tool: str | None,
    arguments: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Test an MCP server directly, with no agent.

    Starts it, lists its tools, and times calls to one. Exits 1 when it does not start, lists no tools, or fails
    the call.

    \b
    Example:
      tracebench probe --tool search --arguments '{"query": "retry limit"}' -- python3 examples/notes/notes.py serve
    """
    if [bool(argv), url is not None, arm is not None, show is not None].count(True) != 1:
        raise click.UsageError("Give one of: -- COMMAND, --url, --arm, --show.")
    for value, required_value, message in (
        (headers, url, "--header needs --url."),
        (server, arm, "--server needs --arm."),
        (arguments, tool, "--arguments needs --tool."),
    ):
        if value and not required_value:
            raise click.UsageError(message)
    call = _parse_request(tool, arguments) if tool else None

    if show is not None:
        probe = load_probe(open_store(), show)
    elif arm is not None:
        probe = probe_arm(bench, arm, server, call, store=open_store(create=True), **options)
    else:
        probe = probe_server(_create_endpoint(argv, url, headers), call, store=open_store(create=True), **options)
    if as_json:
        print_json(probe)
    else:
        _print_probe(probe)
    click.get_current_context().exit(1 if probe.problem else 0)


def _parse_request(tool: str, arguments: str | None) -> McpRequest:
    try:
        return McpRequest(tool=tool, arguments=msgspec.json.decode(arguments or "{}", type=dict))
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"expected a JSON object. {error}", param_hint="--arguments") from error


def _create_endpoint(argv: tuple[str, ...], url: str | None, headers: tuple[str, ...]) -> Endpoint:
    if url is None:
        return Endpoint(name=argv[0].rpartition("/")[2], argv=list(argv))
    if not all(":" in header[1:] and header.isascii() and header.isprintable() for header in headers):
        raise click.BadParameter("expected 'NAME: VALUE' in ASCII.", param_hint="--header")
    pairs = (header.split(":", 1) for header in headers)
    return Endpoint(
        name=parse_http_url(url, "--url").host, url=url, headers={name: value.strip() for name, value in pairs}
    )


def _format_ms(duration_ms: float | None) -> str | None:
    return None if duration_ms is None else f"{duration_ms:,.2f} ms"


def _print_probe(probe: Probe) -> None:
    repeat_count = len(probe.repeated_calls_ms)
    rows = {
        "probe": probe.id,
        "server": probe.server,
        "protocol": probe.handshake and f"{probe.protocol_version}, by {probe.handshake}",
        "tools": probe.tools and ", ".join(probe.tools),
        "start-up": _format_ms(probe.startup_ms),
        "handshake": _format_ms(probe.handshake_ms),
        "tools/list": _format_ms(probe.list_tools_ms),
        "first call": _format_ms(probe.first_call_ms),
        "repeated call": probe.query_ms and f"{_format_ms(probe.query_ms)}, the median of {repeat_count}",
        "peak memory": probe.peak_memory_bytes and f"{probe.peak_memory_bytes / 1e6:,.0f} MB",
        "results": probe.results,
        "documents": probe.documents,
        "ids": format_one_line("; ".join(probe.ids), 300) if probe.ids else None,
        "result": probe.result and format_one_line(probe.result, 300),
    }
    for name, value in rows.items():
        if value not in (None, []):
            print_stdout(f"{name:<14} {format_one_line(str(value))}")
    print_stdout(f"FAIL: {probe.problem}" if probe.problem else "OK")
