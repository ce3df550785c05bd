import sqlite3
import tempfile
import unittest
from contextlib import closing
from pathlib import Path

from stockroom.db import migrate as migrations
from stockroom.db.connection import Database

GOOD = "ALTER TABLE notes ADD COLUMN author TEXT;\nINSERT INTO notes (body) VALUES ('second');\n"


class Migrating(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.db = Database(str(self.folder / "test.db"))
        self.addCleanup(self.db.close)
        self.write("0001_notes", "CREATE TABLE notes (body TEXT NOT NULL); INSERT INTO notes VALUES ('first');")

    def write(self, name, sql):
        (self.folder / f"{name}.sql").write_text(sql)

    def migrate(self):
        return migrations.migrate(self.db, self.folder)

    def committed(self, sql):
        with closing(sqlite3.connect(self.folder / "test.db", timeout=0)) as other:
            return other.execute(sql).fetchall()

    def assert_second_fails_whole(self, cause):
        with self.assertRaises(migrations.MigrationError) as caught:
            self.migrate()
        self.assertIn("0002_authors", str(caught.exception))
        self.assertIn(cause, str(caught.exception))
        self.assertFalse(self.db.connection.in_transaction)
        self.assertEqual(self.committed("SELECT * FROM notes"), [("first",)])
        self.assertEqual(migrations.applied(self.db), ["0001_notes"])

    def test_corrected_file_applies(self):
        self.write("0003_later", "CREATE TABLE later (id);")
        for mistake, cause in [
            ("UPDATE ntoes SET body = '';", "no such table: ntoes"),
            ("INSERT INTO notes (body) VALUES (NULL);", "NOT NULL constraint failed"),
            ("INSERT OR ROLLBACK INTO notes (body) VALUES (NULL);", "NOT NULL constraint failed"),
        ]:
            self.write("0002_authors", GOOD + mistake)
            self.assert_second_fails_whole(cause)
        self.write("0002_authors", GOOD)
        self.assertEqual(self.migrate(), ["0002_authors", "0003_later"])
        self.assertEqual(self.committed("SELECT * FROM notes"), [("first", None), ("second", None)])
        self.assertEqual(self.committed("SELECT count(*) FROM schema_migrations"), [(3,)])

    def test_file_is_undone_when_it_cannot_be_recorded(self):
        self.migrate()
        self.db.execute(
            "CREATE TRIGGER full BEFORE INSERT ON schema_migrations BEGIN SELECT RAISE(ABORT, 'no room'); END"
        )
        self.write("0002_authors", GOOD)
        self.assert_second_fails_whole("no room")

    def test_awkward_but_valid_files(self):
        self.write(
            "0002_trigger",
            "-- one; two\nCREATE TABLE copies (body);\n"
            "CREATE TRIGGER copy AFTER INSERT ON notes BEGIN INSERT INTO copies VALUES (NEW.body); END;\n"
            "INSERT INTO notes VALUES ('a;b'); INSERT INTO notes VALUES ('no semicolon')",
        )
        self.write("0003_comment", "INSERT INTO notes VALUES ('last'); -- no newline after this")
        self.assertEqual(self.migrate(), ["0001_notes", "0002_trigger", "0003_comment"])
        self.assertEqual(self.committed("SELECT * FROM copies"), [("a;b",), ("no semicolon",), ("last",)])
        self.assertEqual(self.migrate(), [])
