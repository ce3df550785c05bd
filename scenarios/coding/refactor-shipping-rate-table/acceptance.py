import ast
import dataclasses
import itertools
import unittest
from unittest import mock

from stockroom import shipping
from stockroom.errors import Invalid

from .structure import modules, strings

COUNTRY = "is not offered for this country"
WEIGHT = "is not offered at this weight"
GRAMS = [1, 1000, 1001, 2000, 2001, 30000, 30001]
PRICES = {
    ("standard", "DE"): [490, 490, 490, 490, 540, 1890, 1940],
    ("standard", "FR"): [990, 990, 990, 990, 1110, 4350, 4470],
    ("standard", "US"): [2390, 2390, 2790, 2790, 3190, 13990, 14390],
    ("express", "DE"): [1290, 1290, 1390, 1390, 1490, 4190, WEIGHT],
    ("express", "FR"): [2490, 2490, 2740, 2740, 2990, 9740, WEIGHT],
    ("pickup", "DE"): [0] * 7,
}
FREE_FROM = {("standard", "DE"): 10000, ("standard", "FR"): 25000}


def outcome(*arguments):
    try:
        return shipping.cost(*arguments)
    except Invalid as error:
        return error.fields["shipping_method"]


class Tariff(unittest.TestCase):
    def test_prices_and_refusals_are_unchanged(self):
        for service in itertools.product(["standard", "express", "pickup", "drone"], ["DE", "FR", "US"]):
            for goods in [0, 9999, 10000, 24999, 25000, 10**7]:
                free = service in FREE_FROM and goods >= FREE_FROM[service]
                expected = [0] * 7 if free else PRICES.get(service, [COUNTRY] * 7)
                self.assertEqual([outcome(*service, grams, goods) for grams in GRAMS], expected, (service, goods))

    def test_table_holds_what_is_offered(self):
        zones = {"DE": "domestic", "FR": "eu", "US": "world"}
        self.assertEqual(set(shipping.RATES), {(method, zones[country]) for method, country in PRICES})
        rate = shipping.Rate(base_cents=1, included_kilos=2, cents_per_extra_kilo=3)
        self.assertEqual((rate.free_from_cents, rate.max_kilos), (None, None))
        with self.assertRaises(dataclasses.FrozenInstanceError):
            rate.base_cents = 2

    def test_table_decides(self):
        rate = shipping.Rate(base_cents=700, included_kilos=5, cents_per_extra_kilo=9, free_from_cents=80, max_kilos=8)
        for method, zone, country in [("freight", "world", "US"), ("express", "domestic", "DE")]:
            with mock.patch.dict(shipping.RATES, {(method, zone): rate}):
                parcels = [(1, 79), (8000, 79), (8000, 80), (8001, 79)]
                self.assertEqual([outcome(method, country, *parcel) for parcel in parcels], [700, 727, 0, WEIGHT])

    def test_cost_names_no_method_or_zone(self):
        body = modules()["stockroom.shipping"].body
        [cost] = [node for node in body if isinstance(node, ast.FunctionDef) and node.name == "cost"]
        self.assertEqual(set(strings(cost)) & {"standard", "express", "pickup", "domestic", "eu", "world"}, set())
