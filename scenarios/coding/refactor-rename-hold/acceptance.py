from stockroom import catalog, inventory
from stockroom.errors import Conflict

from .structure import identifiers, modules
from .support import ServiceTest


class Renamed(ServiceTest):
    def test_new_names_work(self):
        bolt = catalog.get(self.app, "BOLT-M8")
        inventory.reserve(self.app, product=bolt, quantity=70)
        inventory.release(self.app, product_id=bolt.id, quantity=10)
        self.assertEqual(self.stock("BOLT-M8"), (100, 60))
        with self.assertRaisesRegex(Conflict, "Only 40 of BOLT-M8 are available"):
            inventory.reserve(self.app, bolt, 41)

    def test_old_names_are_gone(self):
        for name, tree in modules().items():
            self.assertEqual(identifiers(tree) & {"hold", "unhold"}, set(), name)
