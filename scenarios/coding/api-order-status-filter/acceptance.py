from .support import ServiceTest


class StatusFilter(ServiceTest):
    def setUp(self):
        super().setUp()
        _, other = self.add_customer("Workshop Two", "two@example.com")
        for steps in (["pay"], [], ["pay", "ship"], ["cancel"], ["pay"]):
            self.order(then=steps)
        self.order(by=other, then=["pay"])

    def listed(self, client, query):
        page = self.ok(client.get(f"/orders?{query}"))
        return [order["id"] for order in page["items"]], page["total"]

    def test_one_several_or_no_status(self):
        self.assertEqual(self.listed(self.staff, "status=paid"), ([6, 5, 1], 3))
        self.assertEqual(self.listed(self.staff, "status=pending,cancelled,shipped"), ([4, 3, 2], 3))
        self.assertEqual(self.listed(self.staff, "status=expired"), ([], 0))
        self.assertEqual(self.listed(self.staff, ""), ([6, 5, 4, 3, 2, 1], 6))

    def test_pages_count_the_matches(self):
        self.assertEqual(self.listed(self.staff, "status=paid&per_page=2&page=2"), ([1], 3))

    def test_buyers_see_their_own(self):
        self.assertEqual(self.listed(self.buyer, "status=shipped,paid"), ([5, 3, 1], 3))

    def test_unknown_status(self):
        for status in ["lost", "paid,lost", "paid'"]:
            self.assert_invalid(self.staff.get(f"/orders?status={status}"), "status")
