"""Times whole processes, and prints a measurement beside its target."""

import subprocess
import time
from contextlib import suppress

import psutil


def measure_seconds(actions, rounds, choose=min):
    """Return `choose` of the durations of each of `actions`. They alternate, so that load changes affect all."""
    times = {name: [] for name in actions}
    for _ in range(rounds):
        for name, action in actions.items():
            start_time = time.perf_counter()
            action()
            times[name].append(time.perf_counter() - start_time)
    return {name: choose(durations) for name, durations in times.items()}


def create_process_action(*argv, **options):
    def run_process():
        process = subprocess.run(list(map(str, argv)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, **options)
        assert process.returncode == 0, (argv, process.stderr.decode())

    return run_process


def measure_peak_megabytes(*argv, **options):
    """Return the peak memory of the process `argv` and its workers, counting shared pages once."""
    peak, quiet = 0, {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen(list(map(str, argv)), **quiet, **options) as parent:
        while parent.poll() is None:
            with suppress(psutil.Error):
                usage = [process.memory_full_info() for process in (parent, *parent.children(recursive=True))]
                peak = max(peak, sum(getattr(process, "pss", process.rss) for process in usage))
            time.sleep(0.02)
    assert parent.returncode == 0, argv
    return peak / 1e6


def print_heading(title):
    print(f"\n## {title}\n\n| what | ours | beside | ratio | target | |\n|---|--:|--:|--:|--:|---|", flush=True)


def print_speedup(label, value, reference, target=None, unit="s"):
    verdict = _format_verdict(target and reference / value >= target, target, "at least")
    print(
        f"| {label} | {value:.3g} {unit} | {reference:.3g} {unit} | {reference / value:.1f}x faster | {verdict} |",
        flush=True,
    )


def print_ratio(label, value, reference, target=None, unit="s"):
    verdict = _format_verdict(target and value / reference <= target, target, "at most")
    print(
        f"| {label} | {value:.3g} {unit} | {reference:.3g} {unit} | {value / reference:.2f}x | {verdict} |", flush=True
    )


def _format_verdict(met, target, bound):
    return f"{bound} {target}x | {'met' if met else 'MISSED'}" if target else " | "
