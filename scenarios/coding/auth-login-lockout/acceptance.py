from .released import released_database
from .support import PASSWORD, Client, ServiceTest


class Attempts(ServiceTest):
    def attempt(self, password, email="one@example.com", address="192.0.2.1"):
        return Client(self, address=address).post("/sessions", {"email": email, "password": password})

    def guess(self, times, email="one@example.com"):
        for number in range(times):
            self.assertEqual(self.attempt("a guess", email, f"198.51.100.{number}").error, (401, "bad_credentials"))

    def assert_locked(self, seconds, password=PASSWORD):
        result = self.attempt(password)
        self.assertEqual(result.error, (429, "account_locked"))
        self.assertEqual(result.headers["retry-after"], str(seconds))


class Lockout(Attempts):
    def test_lock_lasts_fifteen_minutes_whatever_is_tried(self):
        self.guess(5)
        self.assert_locked(900)
        self.clock.advance(seconds=899)
        self.assert_locked(1, "another guess")
        self.assert_locked(1)
        self.clock.advance(seconds=1)
        self.ok(self.attempt(PASSWORD))

    def test_success_resets_the_count(self):
        for _ in range(2):
            self.guess(4)
            self.ok(self.attempt(PASSWORD))

    def test_end_of_a_lock_resets_the_count(self):
        self.guess(5)
        self.clock.advance(minutes=15)
        self.guess(5)
        self.assert_locked(900)

    def test_spellings_of_one_account_count_together(self):
        self.guess(3)
        self.guess(2, "ONE@example.com")
        self.assert_locked(900)

    def test_nothing_else_is_locked(self):
        self.guess(5)
        self.ok(self.buyer.get("/me"))
        self.ok(self.attempt(PASSWORD, "staff@example.com"))
        self.guess(7, "nobody@example.com")


class Upgraded(Attempts):
    def settings(self):
        return {"database": released_database(self.folder())}

    def test_count_and_lock_survive_restarts(self):
        self.guess(3)
        self.restart()
        self.guess(2)
        self.restart()
        self.assert_locked(900)
