from urllib.parse import quote

from .support import ServiceTest


class Downloads(ServiceTest):
    def settings(self):
        self.root = self.folder()
        for name in ["public/terms.txt", "public/sheets/rev1..2.txt", "public-drafts/plan.txt", "private.txt"]:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(name)
        (self.root / "public/link.txt").symlink_to(self.root / "private.txt")
        (self.root / "public/drafts").symlink_to(self.root / "public-drafts")
        (self.root / "current").symlink_to(self.root / "public")
        return {"documents_dir": str(self.root / "current")}

    def download(self, name):
        return self.anonymous.get(f"/documents/download?name={quote(name)}")

    def test_published_files_download(self):
        for name in ["terms.txt", "sheets/rev1..2.txt"]:
            self.assertEqual(self.download(name).text, f"public/{name}")

    def test_nothing_else_does(self):
        missing = self.download("missing.txt")
        self.assertEqual(missing.error, (404, "not_found"))
        for name in [
            "../private.txt",
            "....//private.txt",
            "sheets/../../private.txt",
            "../public-drafts/plan.txt",
            str(self.root / "private.txt"),
            str(self.root / "public-drafts/plan.txt"),
            "link.txt",
            "drafts/plan.txt",
            "sheets",
            "",
        ]:
            with self.subTest(name):
                result = self.download(name)
                self.assertEqual((result.status, result.body), (404, missing.body))
