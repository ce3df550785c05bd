from .support import ServiceTest


class EditCustomer(ServiceTest):
    def setUp(self):
        super().setUp()
        self.url = f"/customers/{self.customer_id}"

    def updates(self):
        return [entry for entry in self.audit(f"customer:{self.customer_id}") if entry["action"] == "customer.updated"]

    def test_changes_only_what_is_given(self):
        created = self.ok(self.staff.post("/customers", {"name": "Two", "email": "two@example.com", "country": "DE"}))
        result = self.staff.patch(f"/customers/{created['id']}", {"name": " Two AG ", "country": "CH"})
        self.assertEqual((result.status, result.json), (200, {**created, "name": "Two AG", "country": "CH"}))
        self.assertEqual(self.staff.get(f"/customers/{created['id']}").json["country"], "CH")
        self.assertEqual(self.staff.get(self.url).json["country"], "DE")

    def test_only_real_changes_are_audited(self):
        self.ok(self.staff.patch(self.url, {}))
        self.ok(self.staff.patch(self.url, {"email": "one@example.com"}))
        self.ok(self.staff.patch(self.url, {"name": "Workshop One", "email": "new@example.com"}))
        [entry] = self.updates()
        self.assertEqual(entry["details"], {"email": "new@example.com"})
        self.assertEqual(entry["user_id"], self.staff.get("/me").json["id"])

    def test_refusals_change_nothing(self):
        self.add_customer("Workshop Two", "two@example.com")
        bad = {"name": "", "email": "nope", "country": "XX", "id": 9}
        self.assert_invalid(self.staff.patch(self.url, bad), *bad)
        taken = self.staff.patch(self.url, {"name": "Renamed", "email": "two@example.com"})
        self.assertEqual(taken.error, (409, "duplicate_email"))
        self.assertEqual(self.staff.patch("/customers/999", {"name": "Renamed"}).error, (404, "not_found"))
        self.assertEqual(self.buyer.patch(self.url, {"name": "Renamed"}).status, 403)
        self.assertEqual(self.anonymous.patch(self.url, {"name": "Renamed"}).status, 401)
        self.assertEqual(self.staff.get(self.url).json["name"], "Workshop One")
        self.assertEqual(self.updates(), [])
