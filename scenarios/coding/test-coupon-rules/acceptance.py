from .mutation import assert_catches
from .support import ServiceTest

FAULTS = {
    "refused on its last day": ("today > date", "today >= date"),
    "accepted a day late": (
        "today > date.fromisoformat(coupon.last_day)",
        "(today - date.fromisoformat(coupon.last_day)).days > 1",
    ),
    "refused at exactly the minimum": ("subtotal_cents < coupon", "subtotal_cents <= coupon"),
    "wrong code for a small order": ('"coupon_minimum"', '"coupon_expired"'),
    "one use too many": ("earlier_uses >= coupon", "earlier_uses > coupon"),
    "percentage rounded down": (
        "money.percent_of(subtotal_cents, coupon.value)",
        "subtotal_cents * coupon.value // 100",
    ),
    "fixed amount exceeds the order": ("min(coupon.value, subtotal_cents)", "coupon.value"),
}


class NewTests(ServiceTest):
    def test_they_catch_every_fault(self):
        assert_catches(self, "tests/test_coupons.py", "stockroom/coupons.py", FAULTS)
