from .mutation import assert_catches
from .support import ServiceTest

FAULTS = {
    "old sales count": ("timedelta(days=HISTORY_DAYS)", "timedelta(days=3650)"),
    "losses count as sales": ("reason = 'sale'", "quantity < 0"),
    "every product has the default lead time": ("product.lead_days + SAFETY_DAYS", "7 + SAFETY_DAYS"),
    "need is rounded down": ("needed = math.ceil(", "needed = math.floor("),
    "reserved units count as available": (".available - ", ".on_hand - "),
    "arrived purchases count as on their way": (" WHERE received_at IS NULL", ""),
    "other products' purchases count": (' if purchase["product_id"] == product.id', ""),
    "packs are rounded down": ("math.ceil(shortfall / product.pack_size)", "max(1, shortfall // product.pack_size)"),
    "listed with nothing missing": ("shortfall > 0", "shortfall >= 0"),
    "discontinued products are listed": ("if not product.active:", "if False:"),
    "not sorted by quantity": ('-entry["quantity"]', "0"),
}


class NewTests(ServiceTest):
    def test_they_catch_every_fault(self):
        assert_catches(self, "tests/test_suggestions.py", "stockroom/purchasing.py", FAULTS)
