"""A database file as the released version left it, for the tasks that must upgrade one."""

import shutil
from pathlib import Path

from stockroom.db.connection import Database
from stockroom.db.migrate import migrate

MIGRATIONS = Path(__file__).parents[1] / "stockroom" / "db" / "migrations"
RELEASED = ["0001_accounts", "0002_catalog", "0003_orders", "0004_webhooks", "0005_back_office"]


def released_database(folder, rows=""):
    """Make it in the folder, fill it by running the SQL in `rows`, and return its path."""
    for name in RELEASED:
        shutil.copy(MIGRATIONS / f"{name}.sql", folder)
    path = str(folder / "released.db")
    db = Database(path)
    db.execute("PRAGMA synchronous = OFF")
    migrate(db, folder)
    db.connection.executescript(rows)
    db.close()
    return path
