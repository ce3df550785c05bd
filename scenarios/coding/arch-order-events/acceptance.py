import dataclasses
import json
from unittest import mock

from .structure import imports, modules, within
from .support import ServiceTest

NAMES = ["OrderPlaced", "OrderPaid", "OrderShipped", "OrderCancelled", "OrderExpired"]


class Events(ServiceTest):
    def live_three_orders(self):
        self.order(then=["pay", "ship"])
        self.order(then=["cancel"])
        self.order()
        self.clock.advance(days=2)
        self.assertEqual(self.command("housekeeping")[0], 0)

    def test_each_change_is_published(self):
        from stockroom import events

        seen = []
        for name in NAMES:
            self.app.events.subscribe(getattr(events, name), seen.append)
        self.live_three_orders()
        self.assertEqual(
            [(type(event).__name__, event.order.status, event.actor and event.actor.role) for event in seen],
            [
                ("OrderPlaced", "pending", "customer"),
                ("OrderPaid", "paid", "staff"),
                ("OrderShipped", "shipped", "staff"),
                ("OrderPlaced", "pending", "customer"),
                ("OrderCancelled", "cancelled", "staff"),
                ("OrderPlaced", "pending", "customer"),
                ("OrderExpired", "expired", None),
            ],
        )
        for event in seen:
            self.assertRaises(dataclasses.FrozenInstanceError, setattr, event, "actor", None)

    def test_handlers_run_in_order_on_their_own_bus(self):
        from stockroom import events

        bus, seen = events.EventBus(), []
        self.app.events.subscribe(events.OrderPaid, lambda event: seen.append("another bus"))
        bus.subscribe(events.OrderPaid, lambda event: seen.append("first"))
        bus.subscribe(events.OrderPaid, lambda event: seen.append("second"))
        bus.publish(events.OrderPaid(order=None, actor=None))
        bus.publish(events.OrderPlaced(order=None, actor=None))
        self.assertEqual(seen, ["first", "second"])

    def test_failing_handler_rolls_the_request_back(self):
        from stockroom import events

        self.app.events.subscribe(events.OrderPlaced, mock.Mock(side_effect=RuntimeError))
        with self.assertLogs("stockroom"):
            self.assertEqual(self.buyer.post("/orders", self.basket()).status, 500)
        self.assertEqual(self.stock("BOLT-M8"), (100, 0))

    def test_effects_are_unchanged(self):
        for event in ["placed", "paid", "shipped", "cancelled"]:
            self.ok(self.admin.post("/webhooks", {"url": "https://erp.example/in", "event": f"order.{event}"}))
        self.live_three_orders()
        self.command("deliver-webhooks")
        bodies = [json.loads(body) for _, body, _ in self.transport.posts]
        self.assertEqual(
            [f"{body['event']} {body['data']['status']}" for body in bodies],
            [
                "order.placed pending",
                "order.paid paid",
                "order.shipped shipped",
                "order.placed pending",
                "order.cancelled cancelled",
                "order.placed pending",
                "order.cancelled expired",
            ],
        )
        self.assertEqual(
            [message.subject for message in self.mailer.sent],
            [
                "Order 1 received",
                "Order 1 is on its way",
                "Order 2 received",
                "Order 2 was cancelled",
                "Order 3 received",
            ],
        )
        buyer, staff = (client.get("/me").json["id"] for client in (self.buyer, self.staff))
        placed = ("order.placed", buyer, {"total_cents": 1680})
        for number, later in [
            (1, [("order.paid", staff, {}), ("order.shipped", staff, {})]),
            (2, [("order.cancelled", staff, {})]),
            (3, [("order.expired", None, {})]),
        ]:
            entries = [(entry["action"], entry["user_id"], entry["details"]) for entry in self.audit(f"order:{number}")]
            self.assertEqual(entries, [placed, *later])

    def test_effects_come_only_through_the_bus(self):
        self.ok(self.admin.post("/webhooks", {"url": "https://erp.example/in", "event": "order.placed"}))
        with mock.patch.object(type(self.app.events), "publish"):
            self.live_three_orders()
        self.assertEqual(self.mailer.sent, [])
        self.assertEqual([self.audit(f"order:{number}") for number in (1, 2, 3)], [[], [], []])
        self.assertEqual(self.admin.get("/webhooks/deliveries").json["total"], 0)

    def test_imports(self):
        effects = [f"stockroom.{name}" for name in ("audit", "webhooks", "notifications", "mail", "web.views")]
        trees = modules()
        for name in ["stockroom.orders", "stockroom.events"]:
            self.assertEqual([found for found in imports(name, trees[name]) if within(found, *effects)], [], name)
