from .support import ServiceTest

LINES = [("BOLT-M8", 40), ("NUT-M8", 3), ("BOLT-M8", 5)]


class Reservations(ServiceTest):
    def drift(self, sku, units):
        self.app.db.execute(
            "UPDATE stock SET reserved = reserved + ? WHERE product_id = (SELECT id FROM products WHERE sku = ?)",
            [units, sku],
        )

    def repairs(self, sku):
        return sum(entry["action"] == "stock.repaired" for entry in self.audit(f"product:{sku}"))

    def test_expiry_frees_every_line(self):
        order = self.order(*LINES)
        self.assertEqual([(line["sku"], line["quantity"]) for line in order["lines"]], LINES)
        self.order(("BOLT-M8", 12), then=["pay"])
        self.clock.advance(hours=25)
        self.command("housekeeping")
        self.assertEqual((self.stock("BOLT-M8"), self.stock("NUT-M8")), ((100, 12), (100, 0)))

    def test_expiry_frees_no_more_than_the_order_held(self):
        self.order(*LINES)
        self.clock.advance(hours=20)
        self.order(("BOLT-M8", 2), ("BOLT-M8", 2))
        self.clock.advance(hours=5)
        self.command("housekeeping")
        self.command("housekeeping")
        self.assertEqual(self.stock("BOLT-M8"), (100, 4))

    def test_repair(self):
        self.add_product("PIN-3")
        self.order(("BOLT-M8", 5), ("NUT-M8", 4), ("PIN-3", 1))
        self.order(("BOLT-M8", 7), then=["pay"])
        self.order(("BOLT-M8", 10), then=["pay", "ship"])
        self.drift("BOLT-M8", 40)
        self.drift("NUT-M8", -3)
        self.assertEqual(self.command("check-stock")[0], 1)
        self.assertEqual(self.stock("BOLT-M8"), (90, 52))

        status, output = self.command("check-stock", "--repair")
        self.assertEqual(status, 0)
        self.assertEqual([sku in output for sku in ("BOLT-M8", "NUT-M8", "PIN-3")], [True, True, False])
        self.assertEqual((self.stock("BOLT-M8"), self.stock("NUT-M8")), ((90, 12), (100, 4)))
        self.assertEqual(self.command("check-stock", "--repair")[0], 0)
        self.assertEqual([self.repairs(sku) for sku in ("BOLT-M8", "NUT-M8", "PIN-3")], [1, 1, 0])
