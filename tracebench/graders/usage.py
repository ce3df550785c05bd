"""The usage of a whole run, and the cross-check of the provider's token counts against the client's."""

from collections.abc import Iterator

from tracebench.graders.replay import Replay
from tracebench.log.events import PHASES
from tracebench.parsers.model_calls import parse_model_calls, sum_call_tokens
from tracebench.tokens import sum_if_known


def sum_run_usage(run: Replay) -> tuple[int | None, float | None]:
    """Return the tokens and the cost of all phases of `run`, with the add-on's requests outside them, as in install."""
    expected_phases = [phase for phase in PHASES if phase in run.phases or run.scenario.get_prompts(phase)]
    if not run.phases or any(phase not in run.phases for phase in expected_phases):
        return None, None
    events = (event for event in run.records if event.phase is None)
    other_calls = [call for call in parse_model_calls(events) if call.caller not in ("prepare", "validator")]
    totals = [phase.all_model_tokens.total for phase in run.phases.values()] + [sum_call_tokens(other_calls).total]
    costs = [phase.cost_usd for phase in run.phases.values()] + [call.cost_usd for call in other_calls]
    return sum_if_known(totals), sum_if_known(costs)


def iter_usage_warnings(run: Replay) -> Iterator[str]:
    """Yield a warning for each phase of `run` in which the client reported other tokens than the provider."""
    for phase, trajectory in run.phases.items():
        client_total = trajectory.client_tokens and trajectory.client_tokens.total
        calls = [call for call in trajectory.model_calls or () if call.thread not in ("addon", "unknown")]
        provider_total = sum_call_tokens(call for call in calls if call.caller != "tool").total
        if client_total is not None and provider_total is not None and client_total != provider_total:
            yield (
                f"In the {phase} phase the client reported {client_total:,} tokens, but the provider counted "
                f"{provider_total:,} for its requests. The provider's count is used."
            )
