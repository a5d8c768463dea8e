"""What must hold for any run, checked on seeded random ones."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from evalkit.policy import decide, plan_next
from evalkit.records.policy import Policy, Rule
from evalkit.records.verdict import Verdict
from tests.fakes.runs import baseline_of, case, live, recorded

pytestmark = pytest.mark.filterwarnings("error")
SEEDS = range(40)


class Example:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.cases = [
            case(
                f"case-{number}",
                judges=rng.choice([[], [], ["Goal"], ["Goal", "Tone"]]),
                critical=rng.random() < 0.05,
                weight=rng.choice([1, 1, 3]),
            )
            for number in range(rng.randint(1, 10))
        ]
        self.rates = {one.id: rng.choice([1, 1, 1, 0.9, 0.5, 0]) for one in self.cases}
        lines = [Rule(), Rule(floor=0.7, on_miss="fail"), Rule(delta=0.1), Rule(floor=0.9, on_miss="warn")]
        self.policy = Policy(
            ratchet=rng.choice(["evidence", "evidence", "strict"]),
            rules={name: rng.choice(lines) for name in ("checks", "Goal", "Tone")},
        )
        self.baseline = baseline_of(
            self.results(rng.choice([3, 10]), self.cases[rng.random() < 0.1 :]), self.cases, self.judge
        )
        self.rates[rng.choice(self.cases).id] *= rng.choice([1, 0.5, 0])

    def agent(self, case_id, draw=None):
        return "1" if self.rng.random() < self.rates[case_id] else "0"

    def judge(self, *_):
        return self.rng.choice([1, 1, 0.9, 0.9, 0.8, 0.8, 0.7, 0.4])

    def results(self, draws, cases):
        return {one.id: "".join(self.agent(one.id) for _ in range(draws)) for one in cases}

    def recorded(self):
        return recorded(self.results(self.rng.choice([3, 6]), self.cases), self.cases, self.judge)

    def live(self):
        return live(self.cases, self.baseline, self.policy, self.agent, self.judge)

    def decide(self, run):
        return decide(run, self.baseline, self.policy)

    def changed(self, run, change, evaluators=("checks", "Goal", "Tone")):
        """The run with `change` made to about a fifth of its scores."""
        chosen = [
            one.value is not None and one.evaluator in evaluators and self.rng.random() < 0.2 for one in run.scores
        ]
        return replace(run, scores=[change(one) if hit else one for one, hit in zip(run.scores, chosen, strict=True)])


@pytest.mark.parametrize("seed", SEEDS)
def test_row_order_does_not_matter_and_a_verdict_agrees_with_itself(seed):
    example = Example(seed)
    run = example.live()
    verdict = example.decide(run)
    draws, scores = (example.rng.sample(rows, len(rows)) for rows in (run.draws, run.scores))
    assert example.decide(replace(run, draws=draws, scores=scores)) == verdict
    assert example.decide(replace(run, cases=run.cases[::-1])).status == verdict.status
    assert not plan_next(replace(run, draws=draws, scores=scores), example.baseline, example.policy)
    assert bool(verdict.reasons) == (verdict.status != "pass")
    assert verdict.status == "blocked" or not verdict.regressed
    assert msgspec.json.decode(msgspec.json.encode(verdict), type=Verdict) == verdict


def test_a_worse_result_never_turns_blocked_into_pass():
    blocked = 0
    for example in map(Example, range(100)):
        run = example.recorded()
        if example.decide(run).status != "blocked":
            continue
        blocked += 1
        lower_scores = example.changed(
            run, lambda one: replace(one, value=one.value // 2 if one.evaluator == "checks" else one.value / 2)
        )
        assert example.decide(lower_scores).status == "blocked"
    assert blocked > 30


def test_losing_evidence_never_turns_pass_into_blocked_nor_anything_into_pass():
    statuses = set()
    for example in map(Example, range(100)):
        run = example.recorded()
        lossy = example.changed(run, lambda one: replace(one, status="error", value=None), ["checks"])
        if lossy != run:
            statuses.add((example.decide(run).status, example.decide(lossy).status))
    assert statuses - {("error", "error")} == {("pass", "error"), ("blocked", "error"), ("blocked", "blocked")}
