"""The store's schema, as one migration per format version. A released migration never changes."""

import sqlite3

from sqlite_utils import Database


def _create_tables(db: Database) -> None:
    events = db.create_table(
        "events",
        {
            "chain": str,
            "seq": int,
            "time": int,
            "source": str,
            "kind": str,
            "phase": str,
            "turn": int,
            "origin": str,
            "masked": int,
            "events": int,
            "size": int,
            "block": bytes,
            "digest": bytes,
        },
        pk=("chain", "seq"),
        strict=True,
    )
    abort_statement = "begin select raise(abort, 'the log is append-only'); end"
    for action in ("update", "delete"):
        db.execute(f"create trigger events_no_{action} before {action} on {events.name} {abort_statement}")
    # INSERT OR REPLACE would otherwise remove a row without firing the delete trigger.
    db.execute(
        "create trigger events_no_replace before insert on events "
        f"when exists (select 1 from events where chain = new.chain and seq = new.seq) {abort_statement}"
    )
    chains = db.create_table(
        "chains",
        {
            "id": str,
            "kind": str,
            "batch": str,
            "time": int,
            "header": bytes,
            "head": bytes,
            "sealed": int,
            "writer": str,
        },
        pk="id",
        strict=True,
    )
    chains.create_index(["kind", "batch", "time"])
    grades = db.create_table(
        "grades", {"id": int, "run": str, "key": bytes, "grade": bytes, "calls": bytes}, pk="id", strict=True
    )
    grades.create_index(["run", "key"])
    gradings = db.create_table(
        "gradings", {"number": int, "batch": str, "about": bytes, "grades": str}, pk="number", strict=True
    )
    gradings.create_index(["batch"])


def _add_projections(db: Database) -> None:
    """Format 2 also has model traffic, contamination and judgements, which a reader of format 1 would misgrade."""
    db.create_table("projections", {"run": str, "records": bytes, "phases": bytes}, pk="run", strict=True)


MIGRATIONS = (_create_tables, _add_projections)


def migrate(connection: sqlite3.Connection, version: int) -> None:
    """Apply the migrations after format `version`, inside the transaction that is open on `connection`."""
    db = Database(connection, execute_plugins=False)
    for migration in MIGRATIONS[version:]:
        migration(db)
