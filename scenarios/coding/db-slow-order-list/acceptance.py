from .released import released_database
from .support import ServiceTest


class OrderList(ServiceTest):
    def statements(self, url):
        seen = []
        self.app.db.connection.set_trace_callback(seen.append)
        self.ok(self.staff.get(url))
        self.app.db.connection.set_trace_callback(None)
        return len(seen)

    def add_orders(self, count):
        placed = []
        for number in range(count):
            _, buyer = self.add_customer(f"Shop {number}", f"shop{number}@example.com")
            lines = [("NUT-M8", number + 1), ("BOLT-M8", 1), ("NUT-M8", 1)][: number % 3 + 1]
            placed.append(self.order(*lines, by=buyer, then=["pay"] * (number % 2)))
        return placed

    def test_statements_do_not_grow_with_the_page(self):
        self.order()
        few = self.statements("/orders")
        self.add_orders(9)
        self.assertLessEqual(self.statements("/orders"), few)

    def test_response_is_unchanged(self):
        self.assertEqual(self.staff.get("/orders").json, {"items": [], "total": 0, "page": 1, "per_page": 25})
        placed = self.add_orders(7)
        self.assertEqual([line["sku"] for line in placed[2]["lines"]], ["NUT-M8", "BOLT-M8", "NUT-M8"])
        page = self.ok(self.staff.get("/orders?per_page=3&page=2"))
        self.assertEqual(page, {"items": [placed[3], placed[2], placed[1]], "total": 7, "page": 2, "per_page": 3})


class Upgraded(ServiceTest):
    def settings(self):
        return {"database": released_database(self.folder())}

    def test_lines_are_found_by_index(self):
        [step] = self.app.db.all("EXPLAIN QUERY PLAN SELECT * FROM order_lines WHERE order_id = 1")
        self.assertRegex(step["detail"], r"SEARCH .*INDEX")
