"""Render a compact report for a terminal."""

from collections.abc import Iterable, Iterator, Sequence
from io import StringIO

from rich import box
from rich.console import Console, JustifyMethod, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from tracebench.compare.metrics import COMPARED_METRICS, HEADLINE_METRICS
from tracebench.compare.result import Comparison, Report, Scope
from tracebench.report import blocks, effects, sections
from tracebench.report.blocks import Block, Bullets, Table
from tracebench.report.judges import describe_judge
from tracebench.report.playback import build_playback_tables
from tracebench.report.profile import build_profile_blocks
from tracebench.text import format_one_line

_UNLIMITED_WIDTH = 10_000
_DEFAULT_TABLE_WIDTH = 120
_STATUS_STYLES = {
    "better": "bold green",
    "worse": "bold red",
    "equivalent": "cyan",
    "inconclusive": "yellow",
    "no verdict": "dim",
    "passed": "green",
    "failed": "bold red",
    "unevaluated": "bold red",
}
_MARK_STYLES = {"pass": "green", "fail": "red", "cut_short": "red", "left_out": "yellow"}


def render_terminal(
    report: Report,
    *,
    width: int | None = None,
    color: bool = False,
    scopes: Sequence[Scope] = (),
    all_metrics: bool = False,
) -> str:
    """Return `report` as text, with a breakdown for each of `scopes`.

    If `width` is None, only tables are wrapped. `all_metrics` shows every compared metric, not only the headline ones.
    """
    metrics = COMPARED_METRICS if all_metrics else HEADLINE_METRICS
    headings = [
        Text(f"Batch {format_one_line(blocks.format_title(report))}", "dim"),
        Text(format_one_line(report.answer), "bold"),
    ]
    return _render_text(headings, _build_blocks(report, scopes, metrics, width or _DEFAULT_TABLE_WIDTH), width, color)


def render_profile(report: Report, *, width: int | None = None, color: bool = False, is_brief: bool = False) -> str:
    """Return the profile of `report` as text. If it `is_brief`, it has only the differences and cache breaks."""
    heading = Text(f"Profile of {format_one_line(blocks.format_title(report))}", "bold")
    return _render_text([heading], build_profile_blocks(report.profile, is_brief=is_brief), width, color)


def _render_text(headings: Sequence[Text], body: Iterable[Block], width: int | None, color: bool) -> str:
    output = StringIO()
    console = Console(
        file=output, width=width or _UNLIMITED_WIDTH, height=25, color_system="standard" if color else None
    )
    for heading in headings:
        console.print(heading)
    table_width = width or _DEFAULT_TABLE_WIDTH
    for block in body:
        console.print()
        for renderable in _render_block(block, table_width):
            console.print(renderable, width=table_width if isinstance(block, Table) else None)
    return "".join(f"{line.rstrip()}\n" for line in output.getvalue().splitlines())


def _build_blocks(report: Report, scopes: Sequence[Scope], metrics: Sequence[str], width: int) -> Iterator[Block]:
    overall = [comparison for comparison in report.comparisons if comparison.primary or comparison.metric in metrics]
    if overall:
        yield from effects.build_primary_tables(report)
        yield from _fit_comparison_tables(report, overall, width)
        if not any(pair.primary for pair in report.pairs):
            yield from effects.build_generalization_tables(report)
    else:
        yield from blocks.build_statistics_blocks(report, metrics)
    for scope in scopes:
        comparisons = [
            comparison
            for comparison in (*report.scenario_comparisons, *report.breakdowns)
            if comparison.scope == scope and (comparison.headline or comparison.metric in metrics)
        ]
        if comparisons:
            yield from _fit_comparison_tables(report, comparisons, width)
            yield from blocks.build_verdict_notes(comparisons)
        else:
            yield f"There is nothing to compare by {scope}."
    yield from build_playback_tables(report)
    yield sections.build_outcome_table(report)
    if report.arms[0].reliability.k > 1:
        yield sections.build_reliability_table(report)
    notes = [line for bullets in blocks.build_verdict_notes(overall) for line in bullets.items]
    yield Bullets([*notes, *blocks.describe_tap_overhead(report), *report.validity.notes])
    if report.validity.warnings:
        yield Bullets(report.validity.warnings, warning=True)
    yield from map(describe_judge, report.judges)
    yield from blocks.build_gate_blocks(report)


def _fit_comparison_tables(report: Report, comparisons: Sequence[Comparison], width: int) -> Iterator[Table]:
    """Return the tables of `comparisons`, in their narrow form if any would exceed `width`."""
    narrow = any(sum(_measure_columns(table)) > width for table in blocks.build_comparison_tables(report, comparisons))
    return blocks.build_comparison_tables(report, comparisons, narrow=narrow)


def _measure_columns(table: Table) -> list[int]:
    """Return the width of each column of `table`, including padding."""
    return [max(map(len, column)) + 2 for column in zip(table.headings, *table.rows, strict=True)]


def _render_block(block: Block, width: int) -> Iterator[RenderableType]:
    if isinstance(block, Table):
        if block.title:
            yield Text(format_one_line(block.title), "bold")
        yield _render_table(block, width)
    elif isinstance(block, Bullets):
        grid = RichTable.grid(padding=(0, 1))
        for item in block.items:
            grid.add_row(
                "!" if block.warning else "·", Text(format_one_line(item)), style="yellow" if block.warning else ""
            )
        yield grid
    else:
        yield Text(format_one_line(block))


def _render_table(table: Table, width: int) -> RichTable:
    widths = _measure_columns(table)
    # Wrap only the last column if the table then fits, so that no interval is split across lines.
    wrap_last_only = sum(widths[:-1]) + len("inconclusive") <= width
    result = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, border_style="dim")
    for index, heading in enumerate(table.headings):
        justify: JustifyMethod = "right" if index in table.numeric_columns else "left"
        no_wrap = wrap_last_only and index < len(widths) - 1
        result.add_column(Text(format_one_line(heading)), justify=justify, overflow="fold", no_wrap=no_wrap)
    for row in table.rows:
        result.add_row(*map(_render_cell, row))
    return result


def _render_cell(cell: str) -> Text:
    text = Text(format_one_line(cell), _STATUS_STYLES.get(cell.partition(" (")[0], ""))
    text.highlight_regex(r"\(.*\)$", "dim")
    for name, style in _MARK_STYLES.items():
        text.highlight_regex(f"[{sections.MARKS[name]}]+", style)
    return text
