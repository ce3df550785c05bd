from tracebench.log.events import Event, create_event, get_timestamp
from tracebench.log.records import BatchHeader, RunHeader, RunSealed, Seal


def create_line_event(data, kind="stdout"):
    return Event(get_timestamp(), "client", kind, data, "continuation", 1, "client-1")


def create_run_events(batch="b", lines=(b"one\n", b"two\n", b"three\n")):
    """Return the events of a sealed run in `batch`. Each of `lines` is packed into a separate row."""
    header = RunHeader(batch=batch, scenario="s", arm="a", repetition=1, tier="live", client="generic")
    output = [create_line_event(data, ("stdout", "stderr")[index % 2]) for index, data in enumerate(lines)]
    return [create_event(header), *output, create_event(Seal())]


def add_batch(store, runs):
    for run in runs:
        store.add_chain(create_run_events(), run)
    sealed = [RunSealed(run, store.get_run(run).head) for run in runs]
    store.add_chain(map(create_event, [BatchHeader(batch="b", tier="live"), *sealed, Seal()]), "batch")
