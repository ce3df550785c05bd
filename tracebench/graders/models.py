"""Detects that a model other than the requested one answered the main conversation."""

import re
from functools import lru_cache

from tracebench.trajectory import Trajectory

# A gateway's or cloud's prefix, and the suffixes that name a snapshot or a variant of the same model.
_DECORATION = re.compile(
    r"^.*/|^(?:[a-z-]+\.)?anthropic\.|\[\w+\]$|-v\d+(?::\d+)?$|[-@]\d{8}|-\d{4}-\d\d-\d\d|-\d\d-\d\d(?:\d\d)?$"
    r"|-0\d{2,3}$|-1\d{3}$|[-:@]latest$|-preview|-customtools"
)
# Any other name, such as `opus` or that of a deployment, is an alias for whichever model answers first.
_VERSIONED_NAME = re.compile(r"(?:claude|gemini|gpt)-.*\d|o\d")
_ROUTER_NAME = re.compile(r"auto\b|opusplan")


def find_substitution(trajectory: Trajectory, arm_model: str | None) -> tuple[str, str] | None:
    """Return the requested model and another one that answered in `trajectory`, or None if no other answered."""
    main_calls = [call for call in trajectory.model_calls or () if call.thread == "main"]
    if any(_ROUTER_NAME.match(name or "") for name in (arm_model, trajectory.model)):
        # The client selects a model for each request, so only the provider can substitute one.
        pairs = [(call.requested_model, call.model) for call in main_calls if _is_versioned(call.requested_model)]
    elif trajectory.answering_models:
        requested_model = trajectory.model
        if main_calls and (requested_model != arm_model or not _is_versioned(arm_model)):
            # After a fallback, a client may report the fallback as its model.
            requested_model = main_calls[0].requested_model
        expected_model = requested_model if _is_versioned(requested_model) else trajectory.answering_models[0]
        pairs = [(expected_model, model) for model in trajectory.answering_models]
    else:
        return None
    for expected, answering in pairs:
        if expected and answering and _normalize_name(expected) != _normalize_name(answering):
            return expected, answering
    return None


@lru_cache(maxsize=256)
def _normalize_name(model: str) -> str:
    """Return `model` in a form that is equal for all spellings and snapshots of one model."""
    words = re.split(r"[-.]", _DECORATION.sub("", model.lower()))
    return "-".join(sorted(words, key=str.isdigit)).removesuffix("-0")  # Gateways differ in where the version goes.


def _is_versioned(model: str | None) -> bool:
    return bool(model and _VERSIONED_NAME.match(_normalize_name(model)))
