import ast
import json
import shutil
import subprocess
import sys

from .structure import PACKAGE, identifiers, imports, modules, within
from .support import ServiceTest

HTTP = {"Request", "Response", "HttpError"}


class Layers(ServiceTest):
    def test_core_knows_nothing_of_the_web(self):
        for name, tree in modules().items():
            if within(name, "stockroom.web"):
                continue
            if name == "stockroom.cli":
                tree.body = [node for node in tree.body if getattr(node, "name", "") != "serve"]
            self.assertEqual([found for found in imports(name, tree) if within(found, "stockroom.web")], [], name)
            self.assertEqual(identifiers(tree) & {"Response", "HttpError"}, set(), name)

    def test_nothing_is_defined_twice(self):
        homes = {}
        for name, tree in modules().items():
            for node in tree.body:
                if isinstance(node, ast.ClassDef | ast.FunctionDef):
                    homes.setdefault(node.name, []).append(name)
        for name in HTTP:
            self.assertEqual(homes[name], ["stockroom.web.http"])
        for name in ["Page", "Window", "paginate", "order_view"]:
            self.assertLessEqual(len(homes.get(name, [])), 1, name)

    def test_core_runs_without_the_web_package(self):
        copy = self.folder()
        shutil.copytree(PACKAGE, copy / "stockroom", ignore=shutil.ignore_patterns("web"))
        core = [name for name in modules() if not within(name, "stockroom.web") and "__" not in name]
        script = f"import {', '.join(core)}; raise SystemExit(stockroom.cli.main(['housekeeping']))"
        result = subprocess.run([sys.executable, "-c", script], cwd=copy, capture_output=True, text=True)
        self.assertEqual(result.returncode, 0, result.stderr)


class Behaviour(ServiceTest):
    def settings(self):
        folder = self.folder()
        for name in ["a.pdf", "a.txt", "a.bin"]:
            (folder / name).write_bytes(b"\xff")
        return {"documents_dir": str(folder)}

    def test_downloads(self):
        types = {"pdf": "application/pdf", "txt": "text/plain; charset=utf-8", "bin": "application/octet-stream"}
        for suffix, media_type in types.items():
            result = self.anonymous.get(f"/documents/download?name=a.{suffix}")
            self.assertEqual(result.body, b"\xff")
            self.assertEqual(
                result.headers, {"content-type": media_type, "cache-control": "max-age=3600", "content-length": "1"}
            )

    def test_refused_invoice(self):
        result = self.buyer.get(f"/orders/{self.order()['id']}/invoice")
        error = {"code": "not_invoiced", "message": "An order has no invoice until it is settled."}
        self.assertEqual((result.status, result.json), (409, {"error": error}))

    def test_webhook_body_is_the_order_of_the_api(self):
        self.ok(self.admin.post("/webhooks", {"url": "https://erp.example/in", "event": "order.placed"}))
        order = self.order()
        self.command("deliver-webhooks")
        self.assertEqual(json.loads(self.transport.posts[0][1]), {"event": "order.placed", "data": order})

    def test_pages(self):
        for url in ["/products", "/customers", "/orders", "/audit", "/webhooks/deliveries", "/stock/NUT-M8/movements"]:
            page = self.ok(self.admin.get(f"{url}?page=90"))
            self.assertEqual((page["items"], page["page"], page["per_page"]), ([], 90, 25), url)
