"""The scripted model's default answer contains the delivered context and nothing else."""

import json
from html import escape

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracebench.model_server.context_answer import NO_CONTEXT_ANSWER, build_context_answer, extract_hook_context
from tracebench.model_server.dialect import RequestInfo

PROMPT = "Is the limit 4 attempts or 9?"
LONG_TEXT = " ".join(f"word{index}" for index in range(3000))


def build_answer(delivered_text, injected_texts=(), prompt=PROMPT, **info_fields):
    request_text = f"You are a helpful agent.\n{delivered_text}\nToday is Monday.\n{PROMPT}"
    return build_context_answer(request_text, RequestInfo(**info_fields), injected_texts, [prompt])


def test_answer_without_context_omits_prompt_and_system_text():
    assert build_answer("") == NO_CONTEXT_ANSWER


def test_hook_output_is_included_only_if_it_is_in_request():
    assert build_answer("hook: sent <b>", ["sent <b>\n", "dropped"]) == "sent <b>"


@pytest.mark.parametrize("channel", ["injected_texts", "mcp_results", "memory_texts"])
def test_prompt_echoed_by_addon_is_removed(channel):
    echo = f"No notes for: {PROMPT}"
    assert build_answer(echo, **{channel: [echo]}) == "No notes for:"


def test_short_prompt_is_not_removed_from_inside_words():
    assert build_answer("this thing", ["this thing"], prompt="hi") == "this thing"


@pytest.mark.parametrize("fragments", [[LONG_TEXT[:2000]], [LONG_TEXT[:500], LONG_TEXT[-700:]]], ids=["prefix", "both"])
def test_truncated_text_yields_only_remaining_fragments(fragments):
    assert build_answer("…cut…".join(fragments) + "…", [LONG_TEXT]) == "\n\n".join(fragments)


@given(st.text(st.sampled_from("ab<>&\n é"), max_size=200).filter(str.strip), st.booleans())
def test_delivered_text_is_returned_with_or_without_html_escaping(text, is_escaped):
    assert build_answer(escape(text) if is_escaped else text, [text]) == text.strip()


@pytest.mark.parametrize(
    ("stdout", "expected"),
    [
        (json.dumps({"hookSpecificOutput": {"additionalContext": "fact"}}).encode(), "fact"),
        (b'{"systemMessage": "for the user"}', ""),
        (b'{"hookSpecificOutput": 5}', ""),
        (b"plain \xff", "plain \ufffd"),
        (b"4", "4"),
    ],
)
def test_hook_context_is_extracted_from_stdout(stdout, expected):
    assert extract_hook_context(stdout) == expected
