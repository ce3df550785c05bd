from .support import ServiceTest


class Isolation(ServiceTest):
    def setUp(self):
        super().setUp()
        _, self.other = self.add_customer("Workshop Two", "two@example.com")

    def assert_same_404(self, result, missing):
        self.assertEqual(result.error, (404, "not_found"))
        self.assertEqual(result.body, missing.body)

    def test_reading(self):
        shipped = self.order(then=["pay", "ship"])
        unpaid = self.order()
        for part in ["", "/invoice", "/returns"]:
            with self.subTest(part):
                missing = self.other.get(f"/orders/999{part}")
                for order in (shipped, unpaid):
                    self.assert_same_404(self.other.get(f"/orders/{order['id']}{part}"), missing)
                for client in (self.buyer, self.staff, self.admin):
                    self.assertEqual(client.get(f"/orders/{shipped['id']}{part}").status, 200)

    def test_acting_in_another_name(self):
        basket = self.basket(customer_id=self.customer_id)
        for url in ["/quotes", "/orders"]:
            with self.subTest(url):
                self.assert_same_404(self.other.post(url, basket), self.other.post(url, self.basket(customer_id=999)))
        self.assertEqual(self.staff.get("/orders").json["total"], 0)
        self.assertEqual(self.stock("BOLT-M8"), (100, 0))

    def test_acting_in_the_right_name(self):
        for url in ["/quotes", "/orders"]:
            self.ok(self.buyer.post(url, self.basket()))
            for client in (self.buyer, self.staff):
                self.ok(client.post(url, self.basket(customer_id=self.customer_id)))

    def test_cancelling(self):
        url = f"/orders/{self.order()['id']}/cancel"
        self.assert_same_404(self.other.post(url), self.other.post("/orders/999/cancel"))
        self.ok(self.buyer.post(url))
