from .support import ServiceTest

HEADER = b"sku,name,price,weight_grams\n"


class Upload(ServiceTest):
    def setUp(self):
        super().setUp()
        self.order(("BOLT-M8", 1), ("NUT-M8", 1))

    def test_changes_take_effect_at_once(self):
        self.ok(self.staff.post("/products/import", HEADER + b"BOLT-M8,Bolt,20.00,500\nNUT-M8,Heavy nut,2.50,2400\n"))
        self.assertEqual(self.anonymous.get("/products/BOLT-M8").json["price_cents"], 2000)
        self.assertEqual(self.anonymous.get("/products/NUT-M8").json["name"], "Heavy nut")
        order = self.order(("BOLT-M8", 1), ("NUT-M8", 1))
        self.assertEqual((order["lines"][0]["unit_cents"], order["shipping_cents"]), (2000, 540))

    def test_refused_sheet_changes_nothing(self):
        result = self.staff.post("/products/import", HEADER + b"BOLT-M8,Bolt,20.00,500\nNUT-M8,Nut,free,100\n")
        self.assertEqual(result.status, 422)
        self.assertEqual(self.anonymous.get("/products/BOLT-M8").json["price_cents"], 1000)

    def test_repeated_views_stay_off_the_database(self):
        self.ok(self.staff.post("/products/import", HEADER + b"BOLT-M8,Bolt,20.00,500\n"))
        self.ok(self.anonymous.get("/products/BOLT-M8"))
        self.clock.advance(seconds=30)
        seen = []
        self.app.db.connection.set_trace_callback(seen.append)
        self.ok(self.anonymous.get("/products/BOLT-M8"))
        self.assertEqual([sql for sql in seen if "products" in sql], [])
