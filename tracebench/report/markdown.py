"""Render a report as GitHub-flavored Markdown, for use in a pull request."""

import re

from tracebench.compare.result import Report
from tracebench.report.blocks import Block, Bullets, Table, format_title
from tracebench.report.sections import build_headline_blocks, build_sections
from tracebench.text import format_one_line

# Markdown syntax, and GitHub's autolinks, mentions, emoji and math. Backslash escapes disable only the former.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&@#]|(?<![^\W_])_|_(?![^\W_])|://|www\.|:[\w+-]+:|gh-\d|\$(?!\d)", re.IGNORECASE)
_APPROXIMATE_NUMBER = re.compile(r'["(]?~[\dN][\d,]*')
_BLOCK_MARKER = re.compile(r"[-+=]+|\d+[.)]")


def render_markdown(report: Report) -> str:
    parts = [f"# Report on {_escape_text(format_title(report))}", f"**{_escape_text(report.answer)}**"]
    parts += map(_render_block, build_headline_blocks(report))
    for section in build_sections(report):
        parts += [f"## {section.title}", *map(_render_block, section.blocks)]
    return "\n\n".join(parts) + "\n"


def _escape_text(text: str) -> str:
    """Return `text` as one line that renders literally: each token that could be markup is put in a code span."""
    tokens = format_one_line(text).split(" ")
    for index, token in enumerate(tokens):
        if _contains_markup(token) or (index == 0 and _BLOCK_MARKER.fullmatch(token)):
            tokens[index] = _format_code_span(token)
    return " ".join(tokens)


def _contains_markup(token: str) -> bool:
    # Tildes that occur only at the start of tokens cannot close a strikethrough.
    return bool(_MARKUP.search(token)) and not _APPROXIMATE_NUMBER.fullmatch(token)


def _format_code_span(token: str) -> str:
    if "`" not in token:
        return f"`{token}`"
    fence = "`" * (max(map(len, re.findall("`+", token))) + 1)
    return f"{fence} {token} {fence}"


def _render_block(block: Block) -> str:
    if isinstance(block, Table):
        return _render_table(block)
    if isinstance(block, Bullets):
        prefix = "* **Warning:**" if block.warning else "-"
        return "\n".join(f"{prefix} {_escape_text(item)}" for item in block.items)
    return _escape_text(block)


def _render_table(table: Table) -> str:
    delimiters = ["---:" if index in table.numeric_columns else "---" for index in range(len(table.headings))]
    rows = [[_escape_text(cell).replace("|", "\\|") for cell in row] for row in (table.headings, *table.rows)]
    rows.insert(1, delimiters)
    text = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    if table.collapsed:
        # The blank lines end the HTML block, so that code spans in the title are parsed as Markdown.
        return f"<details><summary>\n\n{_escape_text(table.title)}\n\n</summary>\n\n{text}\n\n</details>"
    return f"{_escape_text(table.title)}:\n\n{text}" if table.title else text
