"""The settings of an arm in a form that reports can compare and publish."""

from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256

import msgspec

from tracebench.suite.bench import Arm

# These keys do not affect a run.
_IGNORED_KEYS = ("baseline", "extends", "label", "scenarios")
# Any other value that is not a boolean can hold a path, a prompt or a secret.
_PUBLIC_KEYS = ("client", "model", "network", "only", "permissions")
_DIGEST_PREFIX = "#"


def summarize_settings(arm: Arm) -> dict[str, str]:
    """Return the value, or else the digest, of each key of `arm` that does not have its default."""
    settings = {}
    for key, value in msgspec.to_builtins(arm).items():
        if key in _PUBLIC_KEYS or type(value) is bool:
            settings[key] = _format_value(value)
        elif key not in _IGNORED_KEYS:
            settings[key] = _DIGEST_PREFIX + sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]
    return settings


def find_setting_differences(
    settings: Sequence[Mapping[str, str]], baseline_settings: Sequence[Mapping[str, str]]
) -> Iterator[tuple[str, str]]:
    """Yield each key that differs between the summaries of two arms' runs, with a description of the difference."""
    defaults = Arm()
    for key in sorted({key for summary in (*settings, *baseline_settings) for key in summary}):
        default = _format_value(getattr(defaults, key, None))
        values, baseline_values = (
            sorted({summary.get(key, default) for summary in side}) for side in (settings, baseline_settings)
        )
        if values and baseline_values and values != baseline_values:
            text, baseline_text = _describe_values(values), _describe_values(baseline_values)
            yield key, "another value" if text == baseline_text else f"{text} against {baseline_text}"


def _format_value(value: object) -> str:
    if type(value) is bool:
        return str(value).lower()
    return str(value) if value else "unset"


def _describe_values(values: Sequence[str]) -> str:
    return " and ".join(dict.fromkeys("set" if value.startswith(_DIGEST_PREFIX) else value for value in values))
