import sqlite3

from .released import released_database
from .support import ServiceTest

CODE = "0012345678905"
PIN = {"sku": "PIN-3", "name": "Pin", "price_cents": 5, "weight_grams": 1}


class Barcodes(ServiceTest):
    def barcode(self, sku):
        return self.ok(self.anonymous.get(f"/products/{sku}"))["barcode"]

    def test_set_keep_and_clear(self):
        self.assertIsNone(self.barcode("BOLT-M8"))
        for _ in range(2):
            self.assertEqual(self.ok(self.staff.patch("/products/BOLT-M8", {"barcode": CODE}))["barcode"], CODE)
        self.ok(self.staff.patch("/products/BOLT-M8", {"name": "Bolt"}))
        self.ok(self.staff.post("/products/import", b"sku,name,price,weight_grams\nBOLT-M8,Bolt,9,500\n"))
        self.assertEqual([item["barcode"] for item in self.anonymous.get("/products").json["items"]], [CODE, None])
        self.ok(self.staff.patch("/products/BOLT-M8", {"barcode": None}))
        self.assertIsNone(self.barcode("BOLT-M8"))
        self.assertIsNone(self.ok(self.staff.post("/products", {**PIN, "barcode": None}))["barcode"])

    def test_bad_values(self):
        for value in ["123456789012", "12345678901234", "123456789012x", 4012345678901, ""]:
            self.assert_invalid(self.staff.post("/products", {**PIN, "barcode": value}), "barcode")
            self.assert_invalid(self.staff.patch("/products/NUT-M8", {"barcode": value}), "barcode")

    def test_duplicates(self):
        self.assertEqual(self.ok(self.staff.post("/products", {**PIN, "barcode": CODE}))["barcode"], CODE)
        again = self.staff.post("/products", {**PIN, "sku": "PIN-4", "barcode": CODE})
        self.assertEqual(again.error, (409, "duplicate_barcode"))
        self.assertEqual(self.staff.patch("/products/NUT-M8", {"barcode": CODE}).error, (409, "duplicate_barcode"))


class Upgraded(ServiceTest):
    def settings(self):
        rows = """
            INSERT INTO products (sku, name, price_cents, weight_grams) VALUES ('OLD-1', 'Old', 7, 1);
            INSERT INTO products (sku, name, price_cents, weight_grams) VALUES ('OLD-2', 'Old', 8, 1);
            UPDATE stock SET on_hand = 12;
        """
        return {"database": released_database(self.folder(), rows)}

    def test_data_is_kept_and_the_database_refuses_duplicates(self):
        product = self.ok(self.anonymous.get("/products/OLD-2"))
        self.assertEqual((product["price_cents"], product["barcode"], self.stock("OLD-2")), (8, None, (12, 0)))
        self.app.db.execute("UPDATE products SET barcode = ? WHERE sku = 'OLD-1'", [CODE])
        with self.assertRaises(sqlite3.IntegrityError):
            self.app.db.execute("UPDATE products SET barcode = ? WHERE sku = 'OLD-2'", [CODE])
