import click

from tracebench.cli.options import open_store
from tracebench.cli.output import print_stdout
from tracebench.text import format_count
lazy from tracebench.log.transfer import merge_stores


@click.command()
@click.argument("stores", nargs=-1, required=True, type=click.Path(exists=True))
def command(stores: tuple[str, ...]) -> None:
    """Copy other stores into this one.

    Chains keep their ids and digests, so merging again adds nothing. A store that fails `verify` is rejected.

    \b
    Example:
      tracebench merge shard-1.db shard-2.db --store all.db
    """
    for path, added_count in merge_stores(stores, lambda: open_store(create=True)):
        print_stdout(f"{path}: added {format_count(added_count, 'chain')}.")
