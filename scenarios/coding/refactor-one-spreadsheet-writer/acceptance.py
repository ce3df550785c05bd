from .structure import calls, identifiers, imports, modules, within
from .support import ServiceTest

PERIOD = "from=2024-03-01&to=2024-03-05"


class Downloads(ServiceTest):
    def test_render(self):
        from stockroom.tabular import render

        self.assertEqual(render(["a", "b"], iter([(1, 'x,"y"'), ["", "z"]])), 'a,b\r\n1,"x,""y"""\r\n,z\r\n')
        self.assertEqual(render(["a", "b"], []), "a,b\r\n")

    def test_files_are_unchanged(self):
        self.add_product("PIN-3", name='Pin, 3" long')
        self.add_product("OLD-1", active=False)
        self.order(by=self.add_customer("Nuts; Bolts", "two@example.com")[1], then=["pay"])
        for url, expected in {
            "/products/export": "sku,name,price,weight_grams\nBOLT-M8,Bolt-M8,10.00,500\nNUT-M8,Nut-M8,2.50,100\n"
            'PIN-3,"Pin, 3"" long",1.00,10\n',
            f"/reports/sales.csv?{PERIOD}": "day,orders,total\r\n2024-03-01,1,16.80\r\n",
            f"/reports/ledger.csv?{PERIOD}": "invoice;date;customer;amount\r\n"
            'INV-2024-000001;2024-03-01;"Nuts; Bolts";16,80\r\n',
        }.items():
            self.assertEqual(self.admin.get(url).text, expected)

    def test_one_module_writes(self):
        trees = modules()
        for name, tree in trees.items():
            if name != "stockroom.tabular" and any(within(module, "csv") for module in imports(name, tree)):
                self.assertEqual(identifiers(tree) & {"writer", "DictWriter"}, set(), name)

    def test_every_download_goes_through_render(self):
        for url in ["/products/export", f"/reports/sales.csv?{PERIOD}", f"/reports/ledger.csv?{PERIOD}"]:
            self.assertIn(("stockroom.tabular", "render"), calls(self.admin.get, url), url)
