from .support import PASSWORD, ServiceTest


class Sessions(ServiceTest):
    def test_wrong_password_and_unknown_address_look_alike(self):
        wrong = self.anonymous.post("/sessions", {"email": "staff@example.com", "password": "guess"})
        unknown = self.anonymous.post("/sessions", {"email": "nobody@example.com", "password": "guess"})
        self.assertEqual(wrong.error, (401, "bad_credentials"))
        self.assertEqual(wrong.body, unknown.body)

    def test_session_ends_by_signing_out_or_with_time(self):
        self.ok(self.staff.request("DELETE", "/sessions/current"))
        self.assertEqual(self.staff.get("/me").status, 401)
        self.assertEqual(self.ok(self.buyer.get("/me"))["role"], "customer")
        self.clock.advance(hours=self.app.settings.session_hours)
        self.assertEqual(self.buyer.get("/me").status, 401)

    def test_roles(self):
        statuses = [client.get("/audit").status for client in (self.anonymous, self.buyer, self.staff, self.admin)]
        self.assertEqual(statuses, [401, 403, 403, 200])

    def test_disabled_user_is_shut_out(self):
        self.ok(self.admin.post(f"/users/{self.staff.get('/me').json['id']}/disable"))
        self.assertEqual(self.staff.get("/me").status, 401)
        attempt = self.anonymous.post("/sessions", {"email": "staff@example.com", "password": PASSWORD})
        self.assertEqual(attempt.status, 401)


class Passwords(ServiceTest):
    def test_change(self):
        self.assert_invalid(self.staff.post("/me/password", {"current": "no", "password": "a new password"}), "current")
        self.ok(self.staff.post("/me/password", {"current": PASSWORD, "password": "a new password"}))
        self.ok(self.sign_in("STAFF@example.com", "a new password").get("/me"))

    def test_reset_code_works_once(self):
        self.ok(self.anonymous.post("/password-resets", {"email": "staff@example.com"}))
        reset = {"token": self.mailer.sent[-1].body.split()[-1], "password": "a new password"}
        self.ok(self.anonymous.post("/password-resets/confirm", reset))
        self.sign_in("staff@example.com", "a new password")
        self.assert_invalid(self.anonymous.post("/password-resets/confirm", reset), "token")

    def test_operator_sets_a_password(self):
        self.assertEqual(self.command("set-password", "staff@example.com", "--password", "short")[0], 1)
        self.assertEqual(self.command("set-password", "staff@example.com", "--password", "a new password")[0], 0)
        self.sign_in("staff@example.com", "a new password")


class Customers(ServiceTest):
    def test_every_bad_field_is_reported(self):
        result = self.staff.post("/customers", {"email": "nope", "country": "XX", "fax": "1"})
        self.assert_invalid(result, "name", "email", "country", "fax")

    def test_address_is_unique(self):
        again = self.staff.post("/customers", {"name": "Again", "email": "one@example.com", "country": "DE"})
        self.assertEqual(again.error, (409, "duplicate_email"))

    def test_notes_and_tags_are_for_staff(self):
        url = f"/customers/{self.customer_id}"
        self.ok(self.staff.post(f"{url}/notes", {"body": "Pays late."}))
        self.ok(self.staff.post(f"{url}/tags", {"tag": "trade"}))
        self.assertEqual(self.staff.get(url).json["tags"], ["trade"])
        self.assertEqual(self.staff.get("/customers?tag=trade").json["total"], 1)
        self.assertNotIn("notes", self.ok(self.buyer.get(url)))
        _, other = self.add_customer("Workshop Two", "two@example.com")
        self.assertEqual(other.get(url).status, 404)
