"""The contract tests that every client plugin must pass, as pytest base classes. Requires pytest."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.driver_contract", f"{__name__}.parser_contract")
