from datetime import UTC, datetime

from .support import ServiceTest

MAY = "from=2024-05-01&to=2024-05-31"


class Ranges(ServiceTest):
    def setUp(self):
        super().setUp()
        moments = [(4, 30, 23, 59, 59), (5, 1, 0, 0, 0), (5, 31, 0, 0, 0), (5, 31, 23, 59, 59), (6, 1, 0, 0, 0)]
        for power, moment in enumerate(moments):
            self.clock.moment = datetime(2024, *moment, tzinfo=UTC)
            self.order(("NUT-M8", 2**power), then=["pay"])

    def first_cells(self, url, delimiter):
        return [line.split(delimiter)[0] for line in self.admin.get(url).text.splitlines()[1:]]

    def test_sales(self):
        for period, expected in [
            (MAY, [("2024-05-01", 1), ("2024-05-31", 2)]),
            ("from=2024-05-31&to=2024-05-31", [("2024-05-31", 2)]),
        ]:
            days = self.ok(self.staff.get(f"/reports/sales?{period}"))["days"]
            self.assertEqual([(day["day"], day["orders"]) for day in days], expected)

    def test_top_products(self):
        products = self.ok(self.staff.get(f"/reports/top-products?{MAY}"))["products"]
        self.assertEqual(products, [{"sku": "NUT-M8", "units": 2 + 4 + 8}])

    def test_downloads(self):
        self.assertEqual(self.first_cells(f"/reports/sales.csv?{MAY}", ","), ["2024-05-01", "2024-05-31"])
        invoices = self.first_cells(f"/reports/ledger.csv?{MAY}", ";")
        self.assertEqual(invoices, ["INV-2024-000002", "INV-2024-000003", "INV-2024-000004"])
