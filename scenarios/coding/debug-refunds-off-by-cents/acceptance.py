from fractions import Fraction
from math import floor

from .support import ServiceTest


class Refunds(ServiceTest):
    def shipped(self, *lines, **more):
        return self.order(*lines, then=["pay", "ship"], **more)

    def refund(self, order, line, quantity, **more):
        data = {"line_id": line["id"], "quantity": quantity, **more}
        return self.ok(self.staff.post(f"/orders/{order['id']}/returns", data))["refund_cents"]

    def paid_out_earlier(self, line, quantity, cents):
        self.app.db.insert(
            "returns", line_id=line["id"], quantity=quantity, refund_cents=cents, at="2024-03-01T09:00:00Z"
        )

    def test_whole_line(self):
        order = self.shipped(("NUT-M8", 7))
        self.assertEqual(order["lines"][0]["total_cents"], 2083)
        self.assertEqual(self.refund(order, order["lines"][0], 7), 2083)
        self.assertIn("20.83", self.mailer.sent[-1].body)

    def test_running_total_is_the_rounded_share(self):
        self.ok(self.staff.post("/coupons", {"code": "ODD", "kind": "fixed", "value": 137}))
        for parts in ([1] * 7, [3, 1, 3], [1, 1], [2, 5, 1]):
            units = sum(parts)
            order = self.shipped(("NUT-M8", units), ("BOLT-M8", units), ("NUT-M8", units), coupon="ODD")
            for line in order["lines"]:
                returned = refunded = 0
                for quantity in parts:
                    returned += quantity
                    refunded += self.refund(order, line, quantity, damaged=quantity == 1)
                    self.assertEqual(refunded, floor(Fraction(line["total_cents"] * returned, units) + Fraction(1, 2)))

    def test_earlier_refunds_are_made_up_for(self):
        order = self.shipped(("NUT-M8", 7))
        self.paid_out_earlier(order["lines"][0], 5, 1490)
        self.assertEqual(self.refund(order, order["lines"][0], 2), 593)
        listed = self.ok(self.staff.get(f"/orders/{order['id']}/returns"))["returns"]
        self.assertEqual([entry["refund_cents"] for entry in listed], [1490, 593])

    def test_refund_is_never_negative(self):
        self.add_product("SHIM-1", price_cents=3)
        order = self.shipped(("SHIM-1", 100))
        self.assertEqual(order["lines"][0]["total_cents"], 357)
        self.paid_out_earlier(order["lines"][0], 99, 396)
        self.assertEqual(self.refund(order, order["lines"][0], 1), 0)
