import json

import pytest

from tracebench.errors import TracebenchError
from tracebench.suite.script import load_script


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ({"continuation": [{"shel": "ls"}]}, r'continuation\[0\]: unknown key "shel". Did you mean "shell"'),
        ({"setup": [{"error": 200}]}, r"setup\[0\].error: 200 is less than"),
        ({"scenarios": {"retri": {}}}, 'unknown id "retri". Did you mean "retry"'),
        ([], "expected a table"),
    ],
)
def test_invalid_script_error_has_key_path(tmp_path, script, message):
    (tmp_path / "script.json").write_text(json.dumps(script))
    with pytest.raises(TracebenchError, match=f"script.json: .*{message}"):
        load_script(tmp_path / "script.json", ["retry"])
