import sqlite3

from .released import released_database
from .support import ServiceTest

ROWS = """
    INSERT INTO customers VALUES
        (1, 'Mill', 'Mill@example.com', 'AT', '2023-01-01T00:00:00Z'),
        (2, 'Forge', 'FORGE@example.com', 'DE', '2023-01-02T00:00:00Z'),
        (3, 'Mill Two', 'mill@example.com', 'DE', '2023-01-03T00:00:00Z'),
        (4, 'Mill Three', 'MILL@EXAMPLE.COM', 'FR', '2023-01-04T00:00:00Z');
    INSERT INTO users (id, email, password_hash, role, customer_id) VALUES (1, 'b@example.com', '', 'customer', 4);
    INSERT INTO orders (id, customer_id, status, shipping_method, shipping_cents, total_cents, placed_at)
        SELECT id, id, 'paid', 'standard', 0, 100, created_at FROM customers;
    INSERT INTO coupons (id, code, kind, value) VALUES (1, 'ONCE', 'fixed', 100);
    INSERT INTO coupon_uses VALUES (2, 1, 2), (3, 1, 3);
    INSERT INTO customer_notes (customer_id, body, at) VALUES (1, 'a', ''), (3, 'b', ''), (4, 'c', ''), (2, 'd', '');
    INSERT INTO customer_tags VALUES (1, 'trade'), (3, 'trade'), (3, 'export'), (4, 'export'), (4, 'key'), (2, 'new');
    INSERT INTO audit_log VALUES (1, '', NULL, 'customer.created', 'customer:3', '{}');
"""


class Upgraded(ServiceTest):
    def settings(self):
        return {"database": released_database(self.folder(), ROWS)}

    def column(self, sql):
        return [row[0] for row in self.app.db.execute(sql)]

    def test_groups_are_merged(self):
        listed = {item["name"]: item["email"] for item in self.staff.get("/customers").json["items"]}
        self.assertEqual(
            listed, {"Mill": "mill@example.com", "Forge": "forge@example.com", "Workshop One": "one@example.com"}
        )
        mill = self.ok(self.staff.get("/customers/1"))
        self.assertEqual((mill["country"], mill["tags"]), ("AT", ["export", "key", "trade"]))
        self.assertCountEqual([note["body"] for note in mill["notes"]], "abc")
        self.assertEqual(self.staff.get("/customers/2").json["tags"], ["new"])
        self.assertEqual(self.column("SELECT customer_id FROM orders ORDER BY id"), [1, 2, 1, 1])
        self.assertEqual(self.column("SELECT customer_id FROM users WHERE id = 1"), [1])
        self.assertEqual(self.column("SELECT used_by FROM coupon_uses ORDER BY order_id"), [2, 1])
        self.assertEqual(self.column("SELECT subject FROM audit_log WHERE id = 1"), ["customer:3"])
        self.assertEqual(self.column("PRAGMA foreign_key_check"), [])
        self.assertEqual(self.column("PRAGMA foreign_keys"), [1])


class NewCustomers(ServiceTest):
    def create(self, email):
        return self.staff.post("/customers", {"name": "New", "email": email, "country": "DE"})

    def test_addresses_are_lowered(self):
        self.assertEqual(self.ok(self.create("New@Example.com"))["email"], "new@example.com")
        self.assertEqual(self.create("NEW@example.com").error, (409, "duplicate_email"))

    def test_database_refuses_another_spelling(self):
        with self.assertRaises(sqlite3.IntegrityError):
            self.app.db.insert("customers", name="One", email="ONE@example.com", country="DE", created_at="")
