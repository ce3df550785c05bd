from .mutation import assert_catches
from .support import ServiceTest

FAULTS = {
    "burst is one short": ("(self._capacity, now)", "(self._capacity - 1, now)"),
    "allowance grows without limit": ("min(self._capacity, ", "min(math.inf, "),
    "fractions of a second are dropped": ("(now - then).total_seconds()", "int((now - then).total_seconds())"),
    "refills at one a second whatever the rate": (".total_seconds() * self._per_second", ".total_seconds()"),
    "a refusal costs a token": (
        "            return math.ceil",
        "            self._state[key] = (tokens - 1, now)\n            return math.ceil",
    ),
    "wait is rounded down": (
        "math.ceil((1 - tokens) / self._per_second)",
        "max(1, int((1 - tokens) / self._per_second))",
    ),
    "wait ignores what has come back": ("(1 - tokens) / self", "1 / self"),
    "callers share an allowance": ("        now = self", "        key = ''\n        now = self"),
}


class NewTests(ServiceTest):
    def test_they_catch_every_fault(self):
        assert_catches(self, "tests/test_throttling.py", "stockroom/web/buckets.py", FAULTS)
