"""Plays one recording back repeatedly with each real client. Exits 1 unless all match and a changed hook is caught.

Usage: python -m tests.benchmarks.playback [COUNT [CLIENT...]]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.playback.conversations import CHANGED_HOOK_TEXT, CLIENTS, play_back, record_conversation, write_arm


def measure_client(directory, client, count):
    """Return whether `count` playbacks match, every other one without the sandbox, and a changed one diverges."""
    recording = record_conversation(directory, client)
    matched_count = 0
    for index in range(count):
        run = play_back(directory, recording, write_arm(directory, client), sandbox="off" if index % 2 else "auto")
        grade = run.grade
        is_match = grade.outcome == "pass" and not grade.divergence and run.get_patch() == recording.get_patch()
        matched_count += is_match
        if not is_match:
            print(client, index, grade.explanation, grade.divergence, grade.playback.diff, sep="\n", flush=True)
    divergence = play_back(directory, recording, write_arm(directory, client, CHANGED_HOOK_TEXT)).grade.divergence
    print(f"{client}: {matched_count} of {count} matched; changed hook: {divergence}", flush=True)
    return matched_count == count and divergence is not None and divergence.source == "hook"


def main(count="20", *clients):
    results = []
    for client in clients or CLIENTS:
        with TemporaryDirectory() as directory:
            results.append(measure_client(Path(directory), client, int(count)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
