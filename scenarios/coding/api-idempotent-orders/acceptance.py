import json

from .released import released_database
from .support import ServiceTest


class Retries(ServiceTest):
    def send(self, body=None, key="key-1", by=None):
        return (by or self.buyer).post("/orders", body or self.basket(), {"Idempotency-Key": key})

    def assert_new(self, result, order_id):
        self.assertEqual((result.status, result.json.get("id")), (201, order_id))
        self.assertNotIn("idempotent-replay", result.headers)

    def assert_replay(self, result, first):
        self.assertEqual((result.status, result.json), (201, first.json))
        self.assertEqual(result.headers["idempotent-replay"], "true")


class Idempotency(Retries):
    def test_repeat_has_no_effect(self):
        self.ok(self.admin.post("/webhooks", {"url": "https://erp.example/in", "event": "order.placed"}))
        first = self.send()
        self.assert_new(first, 1)
        self.ok(self.staff.post("/orders/1/pay"))
        self.assert_replay(self.send(by=self.sign_in("one@example.com")), first)
        self.assertEqual(self.stock("BOLT-M8"), (100, 1))
        self.assertEqual(len(self.mailer.sent), 1)
        self.assertEqual(self.admin.get("/webhooks/deliveries").json["total"], 1)

    def test_layout_of_the_body_does_not_matter(self):
        first = self.send()
        self.assert_replay(self.send(json.dumps(self.basket(), indent=2, sort_keys=True).encode()), first)

    def test_different_body(self):
        self.send()
        self.assertEqual(self.send(self.basket(("BOLT-M8", 2))).error, (409, "idempotency_conflict"))

    def test_different_customer_is_a_different_body(self):
        other_id, _ = self.add_customer("Workshop Two", "two@example.com")
        self.assert_new(self.send(self.basket(customer_id=self.customer_id), by=self.staff), 1)
        result = self.send(self.basket(customer_id=other_id), by=self.staff)
        self.assertEqual(result.error, (409, "idempotency_conflict"))

    def test_other_keys_users_and_no_key(self):
        colleague = self.add_user("colleague@example.com", "customer", customer_id=self.customer_id)
        self.assert_new(self.send(), 1)
        self.assert_new(self.send(key="key-2"), 2)
        self.assert_new(self.send(by=colleague), 3)
        self.assertEqual([self.order()["id"], self.order()["id"]], [4, 5])

    def test_failure_does_not_use_the_key_up(self):
        self.assertEqual(self.send(self.basket(("BOLT-M8", 101))).error, (409, "out_of_stock"))
        self.assert_new(self.send(), 1)

    def test_key_is_new_after_a_day(self):
        first = self.send()
        self.clock.advance(hours=23, minutes=59)
        self.assert_replay(self.send(), first)
        self.clock.advance(minutes=2)
        second = self.send(self.basket(("NUT-M8", 1)))
        self.assert_new(second, 2)
        self.assert_replay(self.send(self.basket(("NUT-M8", 1))), second)


class Upgraded(Retries):
    def settings(self):
        return {"database": released_database(self.folder())}

    def test_keys_survive_a_restart(self):
        first = self.send()
        self.restart()
        self.assert_replay(self.send(), first)
