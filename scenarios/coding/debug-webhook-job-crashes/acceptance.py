from stockroom.transport import Reply

from .support import ServiceTest


class RetryAfter(ServiceTest):
    def subscribe(self, name):
        self.ok(self.admin.post("/webhooks", {"url": f"https://{name}.example/in", "event": "order.placed"}))

    def deliveries(self):
        return self.ok(self.admin.get("/webhooks/deliveries?per_page=100"))["items"]

    def test_other_deliveries_go_out_once(self):
        for name in ("first", "down", "last"):
            self.subscribe(name)
        self.order()
        self.transport.replies = [Reply(200), Reply(503, {"retry-after": "Fri, 01 Mar 2024 11:30:00 GMT"})]
        for _ in range(2):
            self.assertEqual(self.command("deliver-webhooks")[0], 0)
            self.clock.advance(minutes=1)
        self.assertEqual(len(self.transport.posts), 3)
        self.assertEqual([entry["status"] for entry in self.deliveries()], ["delivered", "pending", "delivered"])

    def test_time_of_the_next_attempt(self):
        self.subscribe("down")
        for value, expected in [
            ("Fri, 01 Mar 2024 11:30:00 GMT", "2024-03-01T11:30:00Z"),
            ("120", "2024-03-01T09:02:00Z"),
            ("Mon, 01 Apr 2024 00:00:00 GMT", "2024-03-02T09:00:00Z"),
            ("90000", "2024-03-02T09:00:00Z"),
            ("9" * 20, "2024-03-02T09:00:00Z"),
            ("Thu, 29 Feb 2024 11:30:00 GMT", "2024-03-01T09:01:00Z"),
            ("Fri, 41 Mar 2024 11:30:00 GMT", "2024-03-01T09:01:00Z"),
            ("-5", "2024-03-01T09:01:00Z"),
            ("soon", "2024-03-01T09:01:00Z"),
            ("", "2024-03-01T09:01:00Z"),
        ]:
            self.order()
            self.transport.replies = [Reply(503, {"retry-after": value})]
            self.command("deliver-webhooks")
            self.assertEqual(self.deliveries()[-1]["next_attempt_at"], expected, value)

    def test_back_off_still_doubles(self):
        self.subscribe("down")
        self.order()
        self.transport.replies = [Reply(503, {"retry-after": "soon"})] * 2
        self.command("deliver-webhooks")
        self.clock.advance(minutes=1)
        self.command("deliver-webhooks")
        self.assertEqual(self.deliveries()[0]["next_attempt_at"], "2024-03-01T09:03:00Z")
