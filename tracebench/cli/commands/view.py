from pathlib import Path
lazy import gc
lazy import time
lazy from contextlib import nullcontext, suppress

import click

from tracebench.cli.options import batch_option, get_store_path, graders_option, open_store
from tracebench.cli.output import print_stderr, print_stdout
from tracebench.errors import TracebenchError, suggest_name
lazy from tracebench.log.records import BatchHeader, RunHeader
lazy from tracebench.report.html.templating import build_link
lazy from tracebench.viewer.cache import ViewerCache
lazy from tracebench.viewer.server import ViewerServer, open_in_browser

_STORE_TIMEOUT_SECONDS = 10


@click.command()
@click.argument("run", required=False)
@batch_option
@click.option("--baseline", metavar="ARM", help="Default: each arm's own baseline.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: a free port.")
@click.option("--open", "in_browser", is_flag=True, help="Also open the URL in the browser.")
@graders_option
def command(
    run: str | None, batch: str | None, baseline: str | None, port: int, in_browser: bool, graders: tuple[str, ...]
) -> None:
    """Browse batches, runs and raw events in a local, read-only viewer.

    Prints the URL of the batch, or of RUN.

    \b
    Example:
      tracebench view --open
    """
    _wait_for_store(get_store_path())
    store = open_store(read_only=True)
    cache = ViewerCache(store, graders, baseline)
    page = build_link("batch", batch=batch) if batch else ""
    if run:
        chain = store.get_run(run)
        batch = chain.header.batch
        page = build_link("run", run=chain.id)
    if cache.default_batch:
        name = cache.default_batch = cache.resolve_batch(batch)
        arms = {chain.header.arm for chain in store.list_chains(RunHeader, name)}
        arms |= {planned.arm for chain in store.list_chains(BatchHeader, name) for planned in chain.header.plan}
        if baseline and baseline not in arms:
            raise TracebenchError(f'--baseline: no arm "{baseline}" in {name}. {suggest_name(baseline, arms)}')
    gc.set_threshold(200_000)  # Reading a large run or batch creates many objects and little garbage.
    with ViewerServer(cache, port) as viewer, suppress(KeyboardInterrupt):
        print_stdout(viewer.url + page)
        print_stderr("Anyone with this URL can read the store. Press Ctrl-C to stop the viewer.")
        with open_in_browser(viewer.url + page) if in_browser else nullcontext():
            viewer.wait_closed()


def _wait_for_store(path: Path) -> None:
    """Wait until `path` exists or the timeout expires. A `run` that has just started creates it after planning."""
    if not path.exists():
        print_stderr(f"Waiting up to {_STORE_TIMEOUT_SECONDS} s for `tracebench run` to create {path}.")
    deadline = time.monotonic() + _STORE_TIMEOUT_SECONDS
    while not (path.exists() and path.stat().st_size) and time.monotonic() < deadline:
        time.sleep(0.1)
