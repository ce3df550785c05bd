import ast

from stockroom.mail import Message

from .released import released_database
from .structure import modules
from .support import ServiceTest


class Outbox(ServiceTest):
    def send_mail(self):
        self.assertEqual(self.command("send-mail")[0], 0)
        return [message.subject for message in self.mailer.sent]

    def refuse(self, subject):
        """Make the mailer fail on one message, and return the list of times at which it was tried."""
        tried, send = [], self.mailer.send

        def flaky(message):
            if message.subject == subject:
                tried.append(self.clock.now())
                raise OSError("refused")
            send(message)

        self.mailer.send = flaky
        return tried

    def test_mail_waits_for_the_job(self):
        order = self.order(then=["pay", "ship"])
        self.ok(self.staff.post("/orders/1/returns", {"line_id": order["lines"][0]["id"], "quantity": 1}))
        self.order(then=["cancel"])
        self.assertEqual(self.mailer.sent, [])
        self.send_mail()
        self.clock.advance(hours=1)
        self.assertEqual(
            self.send_mail(),
            [
                "Order 1 received",
                "Order 1 is on its way",
                "Refund for order 1",
                "Order 2 received",
                "Order 2 was cancelled",
            ],
        )
        self.assertEqual(
            self.mailer.sent[2], Message("one@example.com", "Refund for order 1", "We are refunding EUR 11.90.")
        )

    def test_enqueue_is_part_of_the_transaction(self):
        from stockroom import outbox

        with self.assertRaises(KeyError), self.app.db.transaction():
            outbox.enqueue(self.app, Message("one@example.com", "Dropped", "Text"))
            raise KeyError
        with self.app.db.transaction():
            outbox.enqueue(self.app, Message("one@example.com", "Kept", "Text"))
        self.assertEqual(self.send_mail(), ["Kept"])

    def test_failing_message_is_retried_and_given_up(self):
        tried, start = self.refuse("Order 1 received"), self.clock.now()
        self.order()
        self.order()
        for _ in range(35):
            self.assertEqual(self.send_mail(), ["Order 2 received"])
            self.clock.advance(minutes=1)
        self.assertEqual([(moment - start).seconds // 60 for moment in tried], [0, 1, 3, 7, 15])

    def test_message_goes_out_once_the_server_is_back(self):
        self.refuse("Order 1 received")
        self.order()
        self.assertEqual(self.send_mail(), [])
        del self.mailer.send
        self.clock.advance(minutes=1)
        self.assertEqual(self.send_mail(), ["Order 1 received"])

    def test_reset_code_is_sent_directly(self):
        self.ok(self.anonymous.post("/password-resets", {"email": "one@example.com"}))
        [message] = self.mailer.sent
        self.assertNotIn(message.body.split()[-1], "".join(self.app.db.connection.iterdump()))

    def test_who_calls_the_mailer(self):
        for name, tree in modules().items():
            called = [ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)]
            if any(function.endswith("mailer.send") for function in called):
                self.assertIn(name, ["stockroom.outbox", "stockroom.auth.resets"])


class Upgraded(ServiceTest):
    def settings(self):
        return {"database": released_database(self.folder())}

    def test_queue_survives_a_restart(self):
        self.order()
        self.assertEqual(self.mailer.sent, [])
        self.restart()
        self.command("send-mail")
        self.assertEqual(len(self.mailer.sent), 1)
