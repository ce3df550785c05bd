"""Writes the workload as Inspect AI logs. It runs in Inspect's environment.

python -m tests.benchmarks.inspect_logs real RUNS SEED OUT.eval
python -m tests.benchmarks.inspect_logs messages RUNS SEED OUT.eval
"""

import shutil
import sys
import tempfile
from functools import lru_cache

import inspect_ai
from inspect_ai import log, model, scorer, solver, tool
from inspect_ai.dataset import Sample

from tests.benchmarks.workload import CALLS, FACT, QUESTION, create_workload

MODEL = "mockllm/model"


def create_reply(workload, step):
    if step == CALLS:
        output = model.ModelOutput.from_content(MODEL, workload.answer)
    else:
        output = model.ModelOutput.for_tool_call(MODEL, "read", {"run": workload.number, "step": step})
    used = {"input_tokens": workload.input_tokens, "output_tokens": workload.output_tokens}
    output.usage = model.ModelUsage(**used, total_tokens=sum(used.values()))
    return output


def run_eval(runs, seed, directory):
    """Run a real eval on Inspect's mock model, so that the log has the events that a user's has. Return its path."""
    get_workload = lru_cache(1024)(lambda number: create_workload(seed, number))

    def respond(messages, *_):
        return create_reply(get_workload(int(messages[0].text.partition(":")[0])), len(messages) // 2)

    async def read(run: int, step: int) -> str:
        return get_workload(run).reads[step][1]

    reader = tool.ToolDef(read, description="Reads a file.", parameters={"run": "The run.", "step": "The file."})
    task = inspect_ai.Task(
        dataset=[Sample(f"{number}: {QUESTION}", target=FACT) for number in range(runs)],
        solver=[solver.use_tools(reader), solver.generate()],
        scorer=scorer.includes(),
    )
    (written,) = inspect_ai.eval(
        task, model.get_model(MODEL, custom_outputs=respond), log_dir=directory, display="none"
    )
    assert written.status == "success", written.error
    return written.location


def create_sample(workload):
    messages = [model.ChatMessageUser(content=QUESTION)]
    for step, (_, text) in enumerate(workload.reads):
        message = create_reply(workload, step).message
        messages += message, model.ChatMessageTool(content=text, tool_call_id=message.tool_calls[0].id, function="read")
    output = create_reply(workload, CALLS)
    messages.append(output.message)
    return log.EvalSample(
        id=workload.number + 1, epoch=1, input=QUESTION, target=FACT, messages=messages, output=output
    )


def main(kind, runs, seed, out):
    runs = int(runs)
    with tempfile.TemporaryDirectory() as directory:
        if kind == "real":
            shutil.copy(run_eval(runs, seed, directory), out)
            return
        lean = log.read_eval_log(run_eval(1, seed, directory))
    lean.samples, lean.reductions = [create_sample(create_workload(seed, number)) for number in range(runs)], None
    lean.eval.dataset.sample_ids = list(range(1, runs + 1))
    lean.eval.dataset.samples = lean.results.total_samples = lean.results.completed_samples = runs
    log.write_eval_log(lean, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
