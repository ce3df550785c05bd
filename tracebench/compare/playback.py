"""Totals of the runs of a playback against their recordings."""

from collections.abc import Sequence
from statistics import fmean

from tracebench.compare.result import DivergedRun, PlaybackChange, PlaybackTotal, Proportion
from tracebench.graders.grade import Grade, Playback, PlaybackValues


def summarize_playback(runs: Sequence[Grade]) -> PlaybackTotal:
    """Return the totals of `runs`, the runs of one arm in the tier `playback`."""
    playbacks = [run.playback for run in runs if run.playback and run.playback.complete]
    changes = {name: _compute_change(playbacks, name) for name in PlaybackValues.__struct_fields__}
    return PlaybackTotal(
        matched=sum(bool(run.playback and run.playback.complete and not run.divergence) for run in runs),
        diverged=[
            DivergedRun(run=run.run, scenario=run.scenario, repetition=run.repetition, divergence=run.divergence)
            for run in runs
            if run.divergence
        ],
        same_patch=Proportion.from_values(playback.same_patch for playback in playbacks),
        changes={name: change for name, change in changes.items() if change},
    )


def _compute_change(playbacks: Sequence[Playback], name: str) -> PlaybackChange | None:
    """Return the means of the value `name` over the `playbacks` that have it on both sides, or None if none has."""
    pairs = [(getattr(playback.recorded, name), getattr(playback.current, name)) for playback in playbacks]
    known_pairs = [pair for pair in pairs if None not in pair]
    return PlaybackChange(*map(fmean, zip(*known_pairs, strict=True))) if known_pairs else None
