"""The scripted model's default answer: the context that the add-on and native memory delivered in the request."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from html import unescape

import msgspec

from tracebench.model_server.dialect import RequestInfo

NO_CONTEXT_ANSWER = "I was given nothing about this."

# A shorter fragment of a truncated text could occur in the request by chance.
_MIN_FRAGMENT_LENGTH = 64


def build_context_answer(
    request_text: str, info: RequestInfo, injected_texts: Iterable[str], prompts: Iterable[str]
) -> str:
    """Return the context delivered in a request, without `prompts`, or `NO_CONTEXT_ANSWER` if there is none.

    The context is the MCP results and memory in `info`, and the parts of `injected_texts` that are in `request_text`.
    Those are found by content, because clients mix them with their own text without a reliable delimiter.
    """
    prompt_pattern = "|".join(map(re.escape, sorted(map(_normalize_text, prompts), key=len, reverse=True)))

    def remove_prompts(text: str) -> str:
        return re.sub(rf"(?<!\w)(?:{prompt_pattern})(?!\w)", "", _normalize_text(text)).strip()

    request_text = remove_prompts(request_text)
    fragments: list[str] = []
    for text in injected_texts:
        fragments += _find_fragments(remove_prompts(text), request_text)
    fragments += map(remove_prompts, info.mcp_results + info.memory_texts)
    return "\n\n".join(dict.fromkeys(filter(None, fragments))) or NO_CONTEXT_ANSWER


def extract_hook_context(stdout: bytes) -> str:
    """Return the `additionalContext` in a hook's `stdout` if it is a JSON object, else all of it."""
    try:
        reply = msgspec.json.decode(stdout, type=dict)
    except ValueError:
        return stdout.decode(errors="replace")
    specific_output = reply.get("hookSpecificOutput")
    return str(specific_output.get("additionalContext") or "") if isinstance(specific_output, dict) else ""


def _normalize_text(text: str) -> str:
    """Return `text` unescaped and stripped, since clients escape angle brackets and strip whitespace."""
    return unescape(text).strip()


def _find_fragments(text: str, request_text: str) -> Iterator[str]:
    """Yield `text` if it is in `request_text`, else its longest prefix and suffix that are."""
    if text in request_text:
        yield text
        return
    lengths = range(1, len(text) + 1)
    prefix_length = bisect_left(lengths, True, key=lambda length: text[:length] not in request_text)
    if prefix_length >= _MIN_FRAGMENT_LENGTH:
        yield text[:prefix_length]
    suffix_length = bisect_left(lengths, True, key=lambda length: text[-length:] not in request_text)
    if suffix_length >= _MIN_FRAGMENT_LENGTH:
        yield text[-suffix_length:]
