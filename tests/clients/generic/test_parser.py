import pytest

from tracebench.parsers.phase import parse_phase
from tracebench.testing.events import UNKNOWN_COUNTS, create_client_events, get_counts


def test_answer_is_stdout_of_last_process_and_counts_are_unknown():
    second = create_client_events([b"Line one.\n", b'{"type": "result"}\xff'], at=2000, origin="client-2")
    trajectory = parse_phase("generic", create_client_events([b"Earlier.\n"]) + second)
    assert (trajectory.completed, trajectory.answer) == (True, 'Line one.\n{"type": "result"}\ufffd')
    assert (trajectory.tool_calls, get_counts(trajectory.all_model_tokens), trajectory.unparsed_lines) == (
        None,
        UNKNOWN_COUNTS,
        0,
    )


@pytest.mark.parametrize(("lines", "code", "failure"), [([], 0, None), ([b"a"], 3, "error"), ([b"a"], -9, None)])
def test_exit_code_0_completes_and_signal_is_not_client_failure(lines, code, failure):
    trajectory = parse_phase("generic", create_client_events(lines, code=code))
    assert (trajectory.completed, trajectory.failure) == (code == 0, failure)
