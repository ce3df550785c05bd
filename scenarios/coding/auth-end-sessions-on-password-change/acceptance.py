from .support import PASSWORD, ServiceTest

EMAIL = "one@example.com"
NEW = "a brand new password"


class NewPassword(ServiceTest):
    def setUp(self):
        super().setUp()
        self.laptop = self.sign_in(EMAIL)
        self.old_code = self.reset_code(EMAIL)
        self.staff_code = self.reset_code("staff@example.com")

    def reset_code(self, email):
        self.ok(self.anonymous.post("/password-resets", {"email": email}))
        return self.mailer.sent[-1].body.split()[-1]

    def confirm(self, code, password=NEW):
        return self.anonymous.post("/password-resets/confirm", {"token": code, "password": password})

    def assert_shut_out(self, *clients):
        for client in clients:
            self.assertEqual(client.get("/me").status, 401)
        self.assert_invalid(self.confirm(self.old_code, "chosen by the thief"), "token")
        self.ok(self.sign_in(EMAIL, NEW).get("/me"))
        self.ok(self.staff.get("/me"))
        self.ok(self.confirm(self.staff_code))

    def test_changed_while_signed_in(self):
        self.ok(self.buyer.post("/me/password", {"current": PASSWORD, "password": NEW}))
        self.ok(self.buyer.get("/me"))
        self.assert_shut_out(self.laptop)

    def test_reset_by_email(self):
        self.ok(self.confirm(self.reset_code(EMAIL)))
        self.assert_shut_out(self.laptop, self.buyer)

    def test_set_by_an_operator(self):
        self.assertEqual(self.command("set-password", EMAIL, "--password", NEW)[0], 0)
        self.assert_shut_out(self.laptop, self.buyer)

    def test_refused_attempts_end_nothing(self):
        self.assertEqual(self.buyer.post("/me/password", {"current": "wrong", "password": NEW}).status, 422)
        self.assertEqual(self.confirm(self.old_code, "short").status, 422)
        self.assertEqual(self.command("set-password", EMAIL, "--password", "short")[0], 1)
        self.ok(self.laptop.get("/me"))
        self.ok(self.confirm(self.old_code))
