import re
import unicodedata
from unicodedata import normalize

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracebench.graders.matching import find, find_span

MATCHING_CASES = [
    ("four attempts", "FOUR Attempts"),
    ("straße", "STRASSE"),
    ("4 attempts", "**4** attempts"),
    ("4 attempts", "***4*** *attempts*"),
    ("4 attempts", "__4__ _attempts_"),
    ("4 attempts", "**the limit: *4* attempts**"),
    ("4 attempts", "**_4_** attempts"),
    ("4 attempts", "`4`\n\t attempts"),
    ("4 attempts", "4\u00a0attempts"),
    ("4 attempts", "4\u2028attempts"),
    ("**4** `attempts`", "4 attempts"),
    ("_four_ attempts", "four attempts"),
    ("write-ahead log", "the **write**-ahead log"),
    ("write—ahead", "the _write_—_ahead_ log"),
    ("rewrite", "re**write**"),
    ("max_retries", "set _max_retries_ to 3"),
    ("max_retries is 3", "__max_retries__ is 3"),
    ("max_retries", r"max\_retries"),
    ("__init__", "in `__init__`"),
    ("call __init__ first", "**call** __init__ first"),
    ("*.py", "only `*.py` files"),
    ("select *", "use **SELECT * FROM**"),
    ("café", "cafe\u0301"),
    ("cafe\u0301", "CAFÉ"),
    ("top 3", "top \uff13"),
    ("top 3", "the top 3."),
    ("top 3", "top 3, then more"),
    ("top 3", "not top 30 but top 3"),
    ("3 items", "done.3 items"),
    ("1,300", "about 1,300 rows"),
    ("3.5", "v3.5"),
]
NON_MATCHING_CASES = [
    ("top 3", "top 30"),
    ("top 3", "top 3.5"),
    ("top 3", "top **3.5**"),
    ("top 3", "top 3,000"),
    ("top 3", "top 3_000"),
    ("3", "30, 3.5, 1,300, 0.3, 13 or .3"),
    ("300 rows", "1,300 rows"),
    ("4 attempts", "14 attempts"),
    ("4 attempts", "**1.4** attempts"),
    ("3.1", "3.11"),
    (".5", "3.5"),
    ("234", "2*3*4"),
    ("maxretries", "max_retries"),
    ("max retries", "max_retries"),
    ("max_retries", "maxretries or max retries"),
    ("abc", "a_b_c"),
    ("self.cache", "self._cache"),
    ("__init__", "the initial value"),
    ("_private", "private"),
    ("*.py", "main.py"),
    ("limit is 9", "limit is ~~9~~ 4"),
    ("cafe", "cafe\u0301"),
    ("for m", "form"),
    ("`", "anything"),
]


@pytest.mark.parametrize(("pattern", "text"), MATCHING_CASES)
def test_pattern_matches(pattern, text):
    assert find(text, ["absent", pattern]) == pattern


@pytest.mark.parametrize(("pattern", "text"), NON_MATCHING_CASES)
def test_pattern_does_not_match(pattern, text):
    assert find(text, [pattern]) is None


tokens = st.lists(st.text("abcéßñ한", min_size=1, max_size=5), min_size=1, max_size=4)


@given(tokens, st.data())
def test_formatting_does_not_prevent_match(tokens, data):
    formatted = ""
    for token in tokens:
        mark = data.draw(st.sampled_from(["", "*", "**", "***", "_", "__", "`"]))
        case = data.draw(st.sampled_from([str.upper, str.lower, str.title]))
        formatted += mark + case(token) + mark + data.draw(st.sampled_from([" ", "\n", " \t ", "\u00a0"]))
    form = data.draw(st.sampled_from(["NFC", "NFD", "NFKC", "NFKD"]))
    assert find(unicodedata.normalize(form, f"So: {formatted}!"), [" ".join(tokens)])


numbers = st.from_regex(r"[0-3]{1,2}([.,][0-3]{1,3})?", fullmatch=True)


@given(numbers, st.lists(numbers, max_size=6))
def test_number_matches_only_complete_number(number, others):
    assert bool(find(" and ".join(others), [number])) == (number in others)


@given(st.text(), st.text(min_size=1))
def test_span_is_valid_for_any_text(text, pattern):
    if find(text, [pattern]) and (span := find_span(text, pattern)):
        assert 0 <= span[0] < span[1] <= len(text)


def test_span_indexes_original_text():
    text = "Not top 30: the **Top**\n`3` of them"
    assert text[slice(*find_span(text, "top 3"))] == "Top**\n`3"


@pytest.mark.parametrize("unit", ["*a ", "_a ", "a__", "*", "_", " _a_b", "**a *"])
def test_unclosed_marks_do_not_stall_search(unit):
    assert find(unit * 100_000 + " x y", ["xy"]) is None


def test_all_unicode_white_space_matches_space():
    spaces = re.findall(r"\s", "".join(map(chr, range(0x3100))))
    assert all(find(f"a{space}b", ["a b"]) for space in spaces)


@given(st.text("aeK —→é\u0301\u0327ßﬁ\u212a\u1100\u1161\u00a0", min_size=1, max_size=8))
def test_text_beyond_ascii_matches_its_folded_form(text):
    pattern = normalize("NFKC", normalize("NFKD", f"x{text}x").casefold())
    assert find(f"An X{text}X.", [pattern]) == pattern
