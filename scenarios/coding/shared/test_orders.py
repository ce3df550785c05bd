import hashlib
import hmac
import json

from stockroom.transport import Reply

from .support import ServiceTest


class Placing(ServiceTest):
    def test_amounts(self):
        order = self.order(("BOLT-M8", 2), ("NUT-M8", 4))
        self.assertEqual([line["total_cents"] for line in order["lines"]], [2380, 1190])
        self.assertEqual((order["shipping_cents"], order["total_cents"]), (490, 4060))

    def test_discount_is_spread_over_the_lines_before_tax(self):
        self.ok(self.staff.post("/coupons", {"code": "spring", "kind": "fixed", "value": 300}))
        quote = self.ok(self.buyer.post("/quotes", self.basket(("BOLT-M8", 2), ("NUT-M8", 4), coupon="SPRING")))
        self.assertEqual([line["total_cents"] for line in quote["lines"]], [2142, 1071])

    def test_short_stock_leaves_nothing_behind(self):
        result = self.buyer.post("/orders", self.basket(("BOLT-M8", 1), ("NUT-M8", 101)))
        self.assertEqual(result.error, (409, "out_of_stock"))
        self.assertEqual(self.stock("BOLT-M8"), (100, 0))
        self.assertEqual(self.staff.get("/orders").json["total"], 0)

    def test_buyers_see_their_own_orders(self):
        _, other = self.add_customer("Workshop Two", "two@example.com")
        order = self.order(by=self.staff, customer_id=self.customer_id)
        self.assertEqual(self.ok(self.buyer.get("/orders"))["items"], [order])
        self.assertEqual(other.get("/orders").json["total"], 0)
        self.assertEqual(other.get(f"/orders/{order['id']}").status, 404)


class Lifecycle(ServiceTest):
    def test_shipping_takes_the_stock(self):
        order = self.order(("BOLT-M8", 3), then=["pay"])
        self.assertEqual(self.stock("BOLT-M8"), (100, 3))
        self.ok(self.staff.post(f"/orders/{order['id']}/ship"))
        self.assertEqual(self.stock("BOLT-M8"), (97, 0))
        self.assertEqual(self.buyer.post(f"/orders/{order['id']}/cancel").error, (409, "wrong_status"))

    def test_cancelling_and_expiry_free_the_stock(self):
        self.order(("BOLT-M8", 3), then=["cancel"])
        unpaid = self.order(("BOLT-M8", 5))
        self.order(("BOLT-M8", 7), then=["pay"])
        self.clock.advance(hours=24)
        self.command("housekeeping")
        self.assertEqual(self.buyer.get(f"/orders/{unpaid['id']}").json["status"], "expired")
        self.assertEqual(self.stock("BOLT-M8"), (100, 7))
        self.assertEqual(self.command("check-stock")[0], 0)

    def test_invoice(self):
        url = f"/orders/{self.order()['id']}"
        self.assertEqual(self.buyer.get(f"{url}/invoice").error, (409, "not_invoiced"))
        self.ok(self.staff.post(f"{url}/pay"))
        self.assertRegex(self.buyer.get(f"{url}/invoice").text, r"(?s)INV-2024-000001.*Total EUR +16\.80")

    def test_returns(self):
        order = self.order(("BOLT-M8", 3), then=["pay", "ship"])
        url, line_id = f"/orders/{order['id']}/returns", order["lines"][0]["id"]
        self.assertEqual(self.ok(self.staff.post(url, {"line_id": line_id, "quantity": 2}))["refund_cents"], 2380)
        self.assertEqual(self.stock("BOLT-M8"), (99, 0))
        self.assert_invalid(self.staff.post(url, {"line_id": line_id, "quantity": 2}), "quantity")
        self.clock.advance(days=31)
        self.assertEqual(self.staff.post(url, {"line_id": line_id, "quantity": 1}).error, (409, "return_window"))

    def test_reports_count_paid_orders(self):
        self.order(("NUT-M8", 50))
        self.order(("BOLT-M8", 2), then=["pay"])
        period = "from=2024-03-01&to=2024-03-31"
        days = self.ok(self.staff.get(f"/reports/sales?{period}"))["days"]
        self.assertEqual(days, [{"day": "2024-03-01", "orders": 1, "total_cents": 2870}])
        top = self.ok(self.staff.get(f"/reports/top-products?{period}"))["products"]
        self.assertEqual(top, [{"sku": "BOLT-M8", "units": 2}])
        self.assertIn("Workshop One;28,70", self.admin.get(f"/reports/ledger.csv?{period}").text)


class Webhooks(ServiceTest):
    def setUp(self):
        super().setUp()
        self.webhook = self.ok(self.admin.post("/webhooks", {"url": "https://erp.example/in", "event": "order.paid"}))
        self.paid = self.order(then=["pay"])

    def test_delivery_is_signed_and_made_once(self):
        self.command("deliver-webhooks")
        self.command("deliver-webhooks")
        [(_, body, headers)] = self.transport.posts
        self.assertEqual(json.loads(body), {"event": "order.paid", "data": self.paid})
        signature = hmac.new(self.webhook["secret"].encode(), body, hashlib.sha256).hexdigest()
        self.assertEqual(headers["X-Stockroom-Signature"], signature)

    def test_gives_up_after_five_attempts(self):
        self.transport.replies = [Reply(500), OSError("no route")] * 5
        for _ in range(7):
            self.command("deliver-webhooks")
            self.clock.advance(hours=1)
        [delivery] = self.admin.get("/webhooks/deliveries").json["items"]
        self.assertEqual((delivery["status"], delivery["attempts"]), ("failed", 5))
