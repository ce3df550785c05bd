import msgspec

from tracebench.jsonl import LineDecoder, TaggedLine
from tracebench.parsers.base import Parser
from tracebench.tokens import UNKNOWN_TOKENS, create_tokens, sum_tokens
from tracebench.trajectory import Message, ToolCall, Trajectory


class Usage(msgspec.Struct):
    input_tokens: int
    output_tokens: int


class Start(TaggedLine, tag="start"):
    session_id: str


class Shell(TaggedLine, tag="shell"):
    id: str
    command: str
    output: str


class Result(TaggedLine, tag="result"):
    answer: str
    usage: Usage


DECODER = LineDecoder(Start | Shell | Result)


def parse_phase(parser_input):
    trajectory = Trajectory(provider="echo")
    calls = {}
    turn_tokens = []
    for order, time, line in DECODER.decode_stream(parser_input.stream, parser_input.counts):
        match line:
            case Start():
                trajectory.session_id = line.session_id
                trajectory.completed = False
                turn_tokens.append(UNKNOWN_TOKENS)  # Until the turn's result arrives.
            case Shell():
                calls[line.id] = ToolCall(
                    id=line.id, name="shell", kind="shell", target=line.command, result=line.output, order=order
                )
            case Result(usage=usage):
                trajectory.messages.append(Message(role="assistant", text=line.answer, time=time, order=order))
                trajectory.answer = line.answer
                trajectory.completed = True
                turn_tokens[-1:] = [create_tokens(usage.input_tokens, 0, 0, usage.output_tokens)]
    trajectory.tool_calls = list(calls.values())
    trajectory.parent_tokens = trajectory.all_model_tokens = sum_tokens(turn_tokens, default=UNKNOWN_TOKENS)
    return trajectory


PARSER = Parser(parse_phase=parse_phase)
