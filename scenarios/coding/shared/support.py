"""Starts the whole service in memory, with fakes for time, mail and outgoing HTTP."""

import contextlib
import io
import json
import tempfile
import unittest
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from stockroom.app import App
from stockroom.auth import users
from stockroom.cli import main
from stockroom.config import Settings
from stockroom.transport import Reply
from stockroom.web.api import Api

PASSWORD = "correct horse battery"


class FakeClock:
    def __init__(self):
        self.moment = datetime(2024, 3, 1, 9, 0, tzinfo=UTC)

    def now(self):
        return self.moment

    def advance(self, **interval):
        self.moment += timedelta(**interval)


class FakeMailer:
    def __init__(self):
        self.sent = []

    def send(self, message):
        self.sent.append(message)


class FakeTransport:
    """Gives the queued replies (an exception is raised), and then 200s."""

    def __init__(self):
        self.posts = []
        self.replies = []

    def post(self, url, body, headers):
        self.posts.append((url, body, headers))
        reply = self.replies.pop(0) if self.replies else Reply(200)
        if isinstance(reply, Exception):
            raise reply
        return reply


@dataclass
class Result:
    status: int
    headers: dict  # names in lower case
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def text(self):
        return self.body.decode()

    @property
    def error(self):
        return self.status, self.json.get("error", {}).get("code")


class Client:
    def __init__(self, case, token=None, address="192.0.2.1"):
        self.case = case
        self.token = token
        self.address = address

    def request(self, method, url, data=None, headers=None):
        body = data if isinstance(data, bytes) else b"" if data is None else json.dumps(data).encode()
        path, _, query = url.partition("?")
        environ = {
            "REQUEST_METHOD": method,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_LENGTH": str(len(body)),
            "REMOTE_ADDR": self.address,
            "wsgi.input": io.BytesIO(body),
        }
        if self.token:
            environ["HTTP_AUTHORIZATION"] = f"Bearer {self.token}"
        for name, value in (headers or {}).items():
            environ["HTTP_" + name.upper().replace("-", "_")] = value
        started = []
        content = b"".join(self.case.api(environ, lambda *arguments: started.extend(arguments)))
        return Result(int(started[0][:3]), {name.lower(): value for name, value in started[1]}, content)

    def get(self, url):
        return self.request("GET", url)

    def post(self, url, data=None, headers=None):
        return self.request("POST", url, data, headers)

    def patch(self, url, data):
        return self.request("PATCH", url, data)


class ServiceTest(unittest.TestCase):
    """Has an administrator, a member of staff, one customer with a buyer, and two products in stock."""

    def settings(self):
        """What a test case wants different."""
        return {}

    def setUp(self):
        self.clock = FakeClock()
        self.mailer = FakeMailer()
        self.transport = FakeTransport()
        defaults = {"database": ":memory:", "password_iterations": 1, "session_hours": 10_000, "request_burst": 10_000}
        self.start(Settings(**defaults | self.settings()))
        self.anonymous = Client(self)
        self.admin = self.add_user("admin@example.com", "admin")
        self.staff = self.add_user("staff@example.com", "staff")
        self.customer_id, self.buyer = self.add_customer("Workshop One", "one@example.com")
        self.add_product("BOLT-M8", price_cents=1000, weight_grams=500)
        self.add_product("NUT-M8", price_cents=250, weight_grams=100)

    def start(self, settings):
        self.app = App(settings, clock=self.clock, mailer=self.mailer, transport=self.transport)
        self.addCleanup(self.app.close)
        self.api = Api(self.app)

    def restart(self):
        """Only a database in a file keeps its contents."""
        self.app.close()
        self.start(self.app.settings)

    def folder(self):
        return Path(self.enterContext(tempfile.TemporaryDirectory()))

    def command(self, *argv):
        """Run a command, and return its exit status and output."""
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            return main(list(argv), self.app), output.getvalue()

    def ok(self, result):
        self.assertLess(result.status, 300, result.body)
        return result.json if result.body else None

    def assert_invalid(self, result, *fields):
        self.assertEqual(result.error, (422, "invalid"))
        self.assertEqual(sorted(result.json["error"]["fields"]), sorted(fields))

    def sign_in(self, email, password=PASSWORD):
        return Client(self, self.ok(Client(self).post("/sessions", {"email": email, "password": password}))["token"])

    def add_user(self, email, role, **more):
        users.create(self.app, {"email": email, "password": PASSWORD, "role": role, **more})
        return self.sign_in(email)

    def add_customer(self, name, email, country="DE"):
        """Return the customer's id, and a client signed in as its buyer."""
        customer = self.ok(self.staff.post("/customers", {"name": name, "email": email, "country": country}))
        return customer["id"], self.add_user(email, "customer", customer_id=customer["id"])

    def add_product(self, sku, stock=100, **fields):
        product = {"sku": sku, "name": sku.title(), "price_cents": 100, "weight_grams": 10, **fields}
        self.ok(self.staff.post("/products", product))
        self.ok(self.staff.post(f"/stock/{sku}/adjustments", {"quantity": stock, "reason": "delivery"}))

    def basket(self, *lines, **more):
        """Lines are (sku, quantity); one bolt if there are none."""
        return {"lines": [{"sku": sku, "quantity": quantity} for sku, quantity in lines or [("BOLT-M8", 1)]], **more}

    def order(self, *lines, by=None, then=(), **more):
        """Place an order, and have staff take it through the steps in `then`."""
        order = self.ok((by or self.buyer).post("/orders", self.basket(*lines, **more)))
        for step in then:
            order = self.ok(self.staff.post(f"/orders/{order['id']}/{step}"))
        return order

    def stock(self, sku):
        level = self.ok(self.staff.get(f"/stock/{sku}"))
        return level["on_hand"], level["reserved"]

    def audit(self, subject):
        return self.ok(self.admin.get(f"/audit?subject={subject}"))["items"]
