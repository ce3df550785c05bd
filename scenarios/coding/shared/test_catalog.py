from .support import ServiceTest

HEADER = b"sku,name,price,weight_grams\n"


class Products(ServiceTest):
    def test_search_and_pages(self):
        page = self.ok(self.anonymous.get("/products?per_page=1&page=2"))
        self.assertEqual(([item["sku"] for item in page["items"]], page["total"]), (["NUT-M8"], 2))
        self.assertEqual(self.anonymous.get("/products?q=bolt").json["total"], 1)
        self.assert_invalid(self.anonymous.get("/products?per_page=500&page=x"), "page", "per_page")

    def test_update_shows_at_once_and_is_audited(self):
        self.ok(self.anonymous.get("/products/BOLT-M8"))
        self.ok(self.staff.patch("/products/BOLT-M8", {"price_cents": 1100, "weight_grams": 500}))
        self.assertEqual(self.anonymous.get("/products/BOLT-M8").json["price_cents"], 1100)
        self.assertEqual(self.audit("product:BOLT-M8")[-1]["details"], {"price_cents": 1100})

    def test_bad_requests(self):
        self.assertEqual(self.anonymous.get("/products/NOPE").error, (404, "not_found"))
        self.assertEqual(self.anonymous.get("/nowhere").error, (404, "not_found"))
        self.assertEqual(self.staff.post("/products", b"{").error, (400, "bad_request"))

    def test_import_and_export(self):
        rows = b"NUT-M8,Nut,2.6,100\nPIN-3,Pin,1,5\n"
        self.assertEqual(self.ok(self.staff.post("/products/import", HEADER + rows)), {"created": 1, "updated": 1})
        exported = self.staff.get("/products/export").text.splitlines()
        self.assertEqual(exported[2:], ["NUT-M8,Nut,2.60,100", "PIN-3,Pin,1.00,5"])

    def test_import_is_all_or_nothing(self):
        self.assert_invalid(self.staff.post("/products/import", HEADER + b"PIN-3,Pin,1,5\nPIN-4,Pin,x,5\n"), "line 3")
        self.assertEqual(self.anonymous.get("/products/PIN-3").status, 404)


class Documents(ServiceTest):
    def settings(self):
        folder = self.folder()
        (folder / "terms.txt").write_text("Terms")
        return {"documents_dir": str(folder)}

    def test_list_and_download(self):
        self.assertEqual(self.anonymous.get("/documents").json, {"names": ["terms.txt"]})
        self.assertEqual(self.anonymous.get("/documents/download?name=terms.txt").text, "Terms")
        self.assertEqual(self.anonymous.get("/documents/download?name=other.txt").status, 404)


class Stock(ServiceTest):
    def test_adjustment_cannot_take_reserved_units(self):
        self.order(("BOLT-M8", 60))
        loss = self.staff.post("/stock/BOLT-M8/adjustments", {"quantity": -41, "reason": "damage"})
        self.assertEqual(loss.error, (409, "out_of_stock"))

    def test_purchase_arrives_once(self):
        purchase = self.ok(self.staff.post("/purchases", {"sku": "NUT-M8", "quantity": 50}))
        self.ok(self.staff.post(f"/purchases/{purchase['id']}/receive"))
        self.assertEqual(self.staff.post(f"/purchases/{purchase['id']}/receive").status, 409)
        self.assertEqual(self.stock("NUT-M8"), (150, 0))
        self.assertEqual(self.staff.get("/stock/NUT-M8/movements").json["items"][0]["quantity"], 50)
