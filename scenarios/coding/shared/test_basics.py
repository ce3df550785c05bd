import unittest

from stockroom import money
from stockroom.config import Settings
from stockroom.db.connection import Database
from stockroom.db.migrate import applied, migrate


class Money(unittest.TestCase):
    def test_halves_round_up(self):
        self.assertEqual([money.divide(cents, 4) for cents in (9, 10, 11)], [2, 3, 3])

    def test_shares_add_up(self):
        self.assertEqual(money.allocate(100, [1, 1, 1]), [34, 33, 33])
        self.assertEqual(money.allocate(10, [1, 2]), [3, 7])

    def test_text(self):
        self.assertEqual(money.format_amount(-5), "-0.05")
        self.assertEqual(money.parse_amount("12.5"), 1250)
        self.assertRaises(ValueError, money.parse_amount, "1.234")


class Configuration(unittest.TestCase):
    def test_environment(self):
        self.assertEqual(Settings.from_environment({"STOCKROOM_RETURN_DAYS": "14"}).return_days, 14)
        with self.assertRaisesRegex(ValueError, "STOCKROOM_RETURN_DAYS"):
            Settings.from_environment({"STOCKROOM_RETURN_DAYS": "soon"})


class Storage(unittest.TestCase):
    def setUp(self):
        self.db = Database(":memory:")
        self.addCleanup(self.db.close)

    def test_migrations_run_once(self):
        self.assertEqual(migrate(self.db), applied(self.db))
        self.assertEqual(migrate(self.db), [])

    def test_inner_transaction_rolls_back_alone(self):
        self.db.execute("CREATE TABLE numbers (value)")
        with self.db.transaction():
            self.db.insert("numbers", value=1)
            with self.assertRaises(KeyError), self.db.transaction():
                self.db.insert("numbers", value=2)
                raise KeyError
        self.assertEqual(self.db.all("SELECT value FROM numbers"), [{"value": 1}])
