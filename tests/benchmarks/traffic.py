"""The stored size and the grading time of recorded traffic as a conversation grows, per unit of new content."""

import json
import random
from functools import partial

from tests.benchmarks.timing import measure_seconds, print_heading, print_ratio
from tests.graders.runs import RunBuilder
from tests.providers.wire import ANTHROPIC_URL, create_anthropic_events, encode_sse
from tracebench.grading.regrade import regrade_batch
from tracebench.log.records import RequestStart, ResponseEnd
from tracebench.log.request_deltas import DeltaEncoder
from tracebench.log.store import Store

FEW, MANY = 25, 250
RUN_COUNT = 10


def create_events(request_count, repetition):
    """Return a run whose requests start at 50 KB and each add a tool result of 7 KB."""
    rng = random.Random(repetition)
    words = [rng.randbytes(3).hex() for _ in range(2000)]
    system = " ".join(rng.choices(words, k=7000))
    messages = [{"role": "user", "content": "Start."}]
    run = RunBuilder(repetition=repetition).add_hook_call("SessionStart", "A note.")
    for index in range(request_count):
        origin = f"request-{index}"
        body = {"model": "m", "system": system, "tools": [{"name": "read"}], "messages": messages}
        run.add_record(RequestStart(method="POST", url=ANTHROPIC_URL), "model", origin)
        run.add_event("model", "request", json.dumps(body), origin)
        run.add_event("model", "response", encode_sse(*create_anthropic_events("m")), origin)
        run.add_record(ResponseEnd(status=200), "model", origin)
        result = {"type": "tool_result", "tool_use_id": origin, "content": " ".join(rng.choices(words, k=1000))}
        messages += [
            {"role": "assistant", "content": [{"type": "tool_use", "id": origin, "name": "read", "input": {}}]},
            {"role": "user", "content": [result]},
        ]
    return map(DeltaEncoder().encode_event, run.add_answer("Done.").build_events())


def has_answer(run):
    return run.answer is not None


def measure_traffic(directory):
    actions, kilobytes = {}, {}
    with Store(directory / "few.db", create=True) as few, Store(directory / "many.db", create=True) as many:
        for request_count, store in {FEW: few, MANY: many}.items():
            for index in range(RUN_COUNT):
                store.add_chain(create_events(request_count, index + 1))
            for grade in regrade_batch(store).iter_grades():
                assert grade.metrics["continuation"].model_requests == request_count
            kilobytes[request_count] = store.db.query("select sum(length(block)) from events")[0][0] / RUN_COUNT / 1e3
            actions["--force", request_count] = partial(regrade_batch, store, graders=[has_answer], force=True)
            actions["from the projection", request_count] = partial(regrade_batch, store, graders=[has_answer])
        times = measure_seconds(actions, 5)
    print_heading(f"One request in a run of {MANY}, beside one in a run of {FEW}")
    print_ratio("stored", kilobytes[MANY] / MANY, kilobytes[FEW] / FEW, 1.2, "KB")
    for label in ("--force", "from the projection"):
        milliseconds = (times[label, count] / count / RUN_COUNT * 1e3 for count in (MANY, FEW))
        print_ratio(label, *milliseconds, 1.2, "ms")
