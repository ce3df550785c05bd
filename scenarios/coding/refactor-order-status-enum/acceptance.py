import re
from enum import StrEnum

from stockroom import orders

from .structure import identifiers, modules, strings
from .support import ServiceTest

VALUES = ["pending", "paid", "shipped", "cancelled", "expired"]
SPELLED = re.compile("^({0})$|['\"]({0})['\"]".format("|".join(VALUES)))


class Statuses(ServiceTest):
    def test_orders_carry_members(self):
        from stockroom.order_status import OrderStatus

        self.assertTrue(issubclass(OrderStatus, StrEnum))
        self.assertEqual({member.name: member.value for member in OrderStatus}, {name.upper(): name for name in VALUES})
        order = self.order(then=["pay"])
        self.assertIs(orders.get(self.app, order["id"]).status, OrderStatus.PAID)
        self.assertEqual([order["status"], self.app.db.value("SELECT status FROM orders")], ["paid", "paid"])
        refusal = self.buyer.post(f"/orders/{order['id']}/cancel").json["error"]["message"]
        self.assertEqual(refusal, "An order that is paid cannot become cancelled.")

    def test_no_literals_remain(self):
        for name, tree in modules().items():
            if name == "stockroom.webhooks":
                self.assertNotIn("OrderStatus", identifiers(tree))
            elif name != "stockroom.order_status":
                self.assertEqual([text for text in strings(tree) if SPELLED.search(text)], [], name)

    def test_coupon_use_comes_back_when_the_order_comes_to_nothing(self):
        self.ok(self.staff.post("/coupons", {"code": "ONCE", "kind": "fixed", "value": 1, "uses_per_customer": 1}))
        self.order(coupon="ONCE", then=["cancel"])
        self.order(coupon="ONCE")
        self.clock.advance(days=2)
        self.command("housekeeping")
        self.order(coupon="ONCE")
        self.assertEqual(self.buyer.post("/orders", self.basket(coupon="ONCE")).error, (409, "coupon_used"))

    def test_queries_match_the_same_orders(self):
        for power, steps in enumerate([[], ["pay"], ["pay", "ship"], ["cancel"]]):
            self.order(("NUT-M8", 2**power), then=steps)
        self.assertEqual(self.command("check-stock")[0], 0)
        period = "from=2024-03-01&to=2024-03-05"
        self.assertEqual(self.staff.get(f"/reports/top-products?{period}").json["products"][0]["units"], 2 + 4)
        self.assertEqual(self.staff.get(f"/reports/sales?{period}").json["days"][0]["orders"], 2)
        invoices = [self.staff.get(f"/orders/{number}/invoice").status for number in (1, 2, 3, 4)]
        self.assertEqual(invoices, [409, 200, 200, 409])
