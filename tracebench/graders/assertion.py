"""Decides whether an answer asserts a fact, or only mentions it.

The method is ConText (Harkema et al., 2009), the extension of NegEx (Chapman et al., 2001): a trigger before or after
a mention changes its status, unless it is part of a pseudo-trigger or a terminator ends its scope first. The statuses
are negated, superseded and guessed. Labels extend a scope over a list or a table column.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from string import ascii_lowercase
from typing import Literal, NamedTuple

from tracebench.graders.matching import iter_mentions
lazy from tracebench.graders import triggers

type Status = Literal["negated", "superseded", "one of several guesses", "only asked about"]

_WINDOW_LENGTH = 300
_LABEL_WINDOW_LENGTH = 2000
_MAX_BARE_ITEM_WORDS = 3
_PUNCTUATION = str.maketrans(
    {"\u2019": "'", "\u2014": " - ", "\u2013": " - ", "\u2192": " -> ", "\u2026": "."}
    | dict.fromkeys('*`"\u201c\u201d\u2018\r')
)
_MARKS = re.compile(r"(?<!\w)['_#>]+(?<!->)(?<!=>)|['_]+(?!\w)")
_CONTRACTIONS = (
    ("cannot", "can not"),
    ("can't", "can not"),
    ("won't", "will not"),
    ("n't", " not"),
    ("it's", "it is"),
    ("that's", "that is"),
    ("'re ", " are "),
    ("'ve ", " have "),
    (" -- ", " - "),
)
_WORD_CHARACTERS = f"{ascii_lowercase}_$"
_PLACEHOLDER = "\0"


class Rejection(NamedTuple):
    """Why a mention does not count: its status, and the words that gave it that status."""

    status: Status
    trigger: str


class Mention(NamedTuple):
    text: str
    start: int
    end: int
    rejection: Rejection | None


def find_assertion(answer: str, patterns: Sequence[str], question: str = "") -> Mention | None:
    """Return the first mention of `patterns` that `answer` asserts, else its first mention, else None.

    `question` is the prompt that was answered. "X does not accept it" denies X only if the question is who accepts.
    """
    first_mention = None
    for text, start, end in iter_mentions(answer, patterns):
        mention = Mention(text, start, end, next(_iter_rejections(_Context(text, start, end), question), None))
        if mention.rejection is None:
            return mention
        first_mention = first_mention or mention
    return first_mention


def _normalize_text(text: str) -> str:
    text = text.lower().translate(_PUNCTUATION)
    for contraction, expansion in _CONTRACTIONS:
        text = text.replace(contraction, expansion)
    return "\n".join(" ".join(line.split()) for line in _MARKS.sub("", text).split("\n"))


class _Context:
    """The normalized text around one mention."""

    def __init__(self, text: str, start: int, end: int) -> None:
        self._source = text, start
        self.mention = _normalize_text(text[start:end])
        before = text[max(start - _WINDOW_LENGTH, 0) : start].replace(_PLACEHOLDER, "")
        window = _normalize_text(f"{before}{_PLACEHOLDER}{text[end : end + _WINDOW_LENGTH]}")
        self.before, _, after = triggers.SOFT_LINE_BREAK.sub(r"\1 ", window).partition(_PLACEHOLDER)
        self.before = self.before.rstrip(_WORD_CHARACTERS)  # A mention may start inside a word.
        self.tail = _match_text(triggers.NOUN_TAIL, after)
        self.after = after[len(self.tail) :]
        """The text after the mention's noun phrase."""
        self.line_start = self.before.rpartition("\n")[2]
        self.sentence_start = triggers.PARENTHESIS.sub("", triggers.SENTENCE_END.split(self.before)[-1])
        self.sentence_end = triggers.SENTENCE_END.split(self.after, maxsplit=1)[0]
        self.is_in_list = bool(triggers.LIST_TAIL.match(self.after) or triggers.LIST_END.search(self.sentence_start))
        # The items of a list share the triggers before its first item.
        head = triggers.LIST_HEAD.sub(" ", self.sentence_start) if self.is_in_list else self.sentence_start
        self.clause = triggers.TERMINATOR.split(head)[-1].lstrip()
        """The part of the mention's clause that precedes it."""

    def iter_labels(self) -> Iterator[str]:
        """Yield each text that labels the mention, and the remark that follows it."""
        label, colon, rest = self.sentence_start.rpartition(":")
        if colon and not re.search(r"[;|]|\b(?:now|but|is)\b", rest):
            yield triggers.TERMINATOR.split(label)[-1]
        if remark := triggers.REMARK.match(self.after):
            yield remark[1]
        is_table_row = self.line_start.startswith("|")
        is_list_item = triggers.LIST_MARKER.match(self.line_start) or (not self.line_start and "\n" in self.before)
        if not (is_table_row or is_list_item):
            return
        text, start = self._source
        lines = _normalize_text(text[max(start - _LABEL_WINDOW_LENGTH, 0) : start]).split("\n")[-2::-1]
        if is_table_row:
            cells = self.line_start.split("|")
            yield from cells[1:-1]
            if header := next((above for line, above in pairwise(lines) if re.match(r"\| ?:?--", line)), None):
                yield from header.split("|")[len(cells) - 1 : len(cells)]
        else:
            introduction = next((line for line in lines if line and not triggers.LIST_MARKER.match(line)), "")
            yield triggers.SENTENCE_END.split(introduction.rstrip(":."))[-1]

    def is_bare_item(self) -> bool:
        """Return whether the mention is one of several values that are listed with no statement about each."""
        if marker := triggers.LIST_MARKER.match(self.line_start):
            is_alone = marker.end() == len(self.line_start) and not self.sentence_end
            neighbors = (*self.before.split("\n")[-2:-1], *self.after.split("\n")[1:2])
            return is_alone and any(map(triggers.LIST_MARKER.match, neighbors))
        items = re.split(", |/", f"{self.sentence_start}{self.tail}{self.sentence_end}")
        short_count = sum(len(item.split()) <= _MAX_BARE_ITEM_WORDS and ":" not in item for item in items)
        return short_count > 2 or (self.is_in_list and len(items) > 1)


def _match_text(expression: re.Pattern[str], text: str) -> str:
    """Return the start of `text` that `expression` matches, or ""."""
    match = expression.match(text)
    return match[0] if match else ""


def _iter_rejections(context: _Context, question: str) -> Iterator[Rejection]:
    finders: tuple[tuple[Status, Iterator[re.Match[str] | None]], ...] = (
        ("superseded", _iter_supersession_triggers(context)),
        ("one of several guesses", _iter_guess_triggers(context)),
        ("negated", _iter_negation_triggers(context, question)),
    )
    for status, matches in finders:
        for match in filter(None, matches):
            yield Rejection(status, match[0].strip(" ,.?(\n"))
    for label in context.iter_labels():
        label = triggers.LIST_MARKER.sub("", label.strip(), count=1)
        if triggers.SUPERSESSION_LABEL.fullmatch(label):
            yield Rejection("superseded", label)
        elif triggers.GUESS_LABEL.search(label):
            yield Rejection("one of several guesses", label)
        elif triggers.NEGATION_LABEL.fullmatch(label):
            yield Rejection("negated", label)
    is_question = context.after[len(context.sentence_end) :].startswith("?")
    if is_question and (verb := _match_text(triggers.QUESTION, context.sentence_start)):
        yield Rejection("only asked about", f"{verb}… ?")


def _iter_negation_triggers(context: _Context, question: str) -> Iterator[re.Match[str] | None]:
    yield triggers.NEGATION.search(triggers.PSEUDO_NEGATION.sub("", context.clause))
    yield triggers.EXCLUSION.search(context.sentence_start)
    yield triggers.RETRACTION.match(context.after)
    if _is_subject(context):
        yield triggers.POST_NEGATION.match(context.after)
        if match := triggers.NEGATED_VERB.match(context.after):
            stem = _match_text(triggers.BEHAVIOR_VERB, match[1])
            if not stem or f" {stem}" in question.lower():
                yield match


def _is_subject(context: _Context) -> bool:
    """Return whether a verb after the mention would be about the mention itself."""
    return not triggers.COMPARISON.search(" ".join(context.sentence_start.split()[-4:]))


def _iter_supersession_triggers(context: _Context) -> Iterator[re.Match[str] | None]:
    if context.line_start.count("~~") % 2:
        yield triggers.STRIKETHROUGH.match(context.after)
    if context.mention[-1:].isdigit():
        yield triggers.ARROW.match(context.after)
    if _is_subject(context):
        yield triggers.POST_SUPERSESSION.match(context.after)
    sequel = " ".join(islice(_iter_sentences(context.after), 2))
    if triggers.REAFFIRMATION.search(sequel):
        return
    yield triggers.SUPERSESSION.search(triggers.PSEUDO_NEGATION.sub("", context.clause))
    yield triggers.ASIDE.search(context.sentence_start)
    yield triggers.LATER_CHANGE.search(sequel) if triggers.PAST_VERB.search(context.sentence_start) else None
    if triggers.PAST.search(context.clause) or re.match(r" (?:was|were|used to|at first|originally)\b", context.after):
        yield triggers.SUCCESSOR.search(sequel)


def _iter_sentences(text: str) -> Iterator[str]:
    return (f"{sentence}." for sentence in triggers.SENTENCE_END.split(text, maxsplit=2))


def _iter_guess_triggers(context: _Context) -> Iterator[re.Match[str] | None]:
    yield triggers.CANDIDATES.search(context.clause) or triggers.RANGE.search(context.sentence_start)
    surroundings = f"{context.before}{_PLACEHOLDER}{context.after}"
    # Under a negation, "or" joins things that are all excluded: "do not retry or queue".
    if " or" in surroundings.replace("(", " ") and not triggers.NEGATION.search(f"{context.clause}{context.mention}"):
        for match in (triggers.ALTERNATIVE.match(context.after), triggers.PRECEDING_ALTERNATIVE.search(context.before)):
            if match and not _is_unit_conversion(context.mention + context.tail, match["alternative"]):
                yield match
    if (match := triggers.POSSIBILITY.search(context.clause)) and len(triggers.POSSIBILITY.findall(surroundings)) > 1:
        yield match
    if context.after.startswith("?"):
        yield re.match(r"\? (?:\S+ ){0,2}\S+\?", context.after) or re.search(r"\? (?:\S+ )?$", context.before)
    yield triggers.UNDECIDED.search(context.sentence_end)
    if context.is_bare_item():
        yield triggers.IGNORANCE.search(surroundings) or triggers.POSSIBILITY.search(context.clause)
    if triggers.EXAMPLE.search(context.clause):
        yield triggers.IGNORANCE.search(context.before)


def _is_unit_conversion(value: str, alternative: str) -> bool:
    """Return whether `value` and `alternative` are quantities in different units: "90 seconds, or 1.5 minutes"."""
    units = [match[1] for text in (value, alternative) if (match := triggers.QUANTITY.search(text)) and match[1]]
    return len(set(units)) == 2
