from tests.graders.runs import BUCKET_SCENARIO, RunBuilder
from tracebench.grading.cache import load_grading

EGRET_SCENARIO = {"expected_facts": [{"id": "bucket", "match_any": ["egret"]}]}
SHORT_GRADER_SOURCE = "def short(run):\n    print('noise')\n    return len(run.answer) < 6\n"


def add_runs(store, *answers, scenario=BUCKET_SCENARIO, **options):
    return [
        store.add_chain(RunBuilder(scenario, watched=False, **options).add_answer(answer).build_events())
        for answer in answers
    ]


def list_outcomes(store, **options):
    return [grade.outcome_label for grade in load_grading(store, **options).iter_grades()]
