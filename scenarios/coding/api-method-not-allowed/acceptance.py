from .support import ServiceTest


class WrongMethod(ServiceTest):
    def test_allowed_methods_are_listed(self):
        for method, path, allowed in [
            ("PUT", "/products/BOLT-M8", "GET, PATCH"),
            ("DELETE", "/orders", "GET, POST"),
            ("GET", "/sessions", "POST"),
            ("GET", "/products/import", "POST"),
            ("POST", "/orders/7/invoice", "GET"),
        ]:
            for client in (self.anonymous, self.admin):
                with self.subTest(method=method, path=path):
                    result = client.request(method, path)
                    self.assertEqual(result.error, (405, "method_not_allowed"))
                    self.assertEqual(result.headers["allow"], allowed)

    def test_unknown_paths_are_still_not_found(self):
        for path in ["/nowhere", "/orders/seven", "/orders/7/nothing"]:
            result = self.admin.request("PUT", path)
            self.assertEqual(result.error, (404, "not_found"))
            self.assertNotIn("allow", result.headers)
