"""What must hold for any run, checked on seeded random ones."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from evalkit.policy import decide, plan_next
from evalkit.policy.means import SHORT_BASELINE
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
        rules = [Rule(), Rule(floor=0.7, on_miss="fail"), Rule(delta=0.1), Rule(floor=0.9, on_miss="warn")]
        self.policy = Policy(
            ratchet=rng.choice(["evidence", "evidence", "strict"]),
            rules={name: rng.choice(rules) for name in ("checks", "Goal", "Tone")},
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


class Ladder:
    """A random suite, and recorded runs of it that each do worse than the one before on some draws.

    A draw gets worse when a judge scores it lower, when it fails its code checks, so that its judges are skipped,
    or when it crashes. A crash never replaces a draw under a hard rule, as it is not worse than a violation.
    """

    def __init__(self, seed, *, flaky):
        self.rng = rng = random.Random(seed)
        self.cases = [
            case(
                f"case-{number}",
                judges=rng.choice([[], ["Goal"], ["Goal"], ["Goal", "Tone"], ["Goal", "Harmfulness"]]),
                critical=rng.random() < 0.05,
                weight=rng.choice([1, 1, 3]),
            )
            for number in range(rng.randint(2, 10))
        ]
        rules = [Rule(), Rule(floor=0.6), Rule(floor=0.7, on_miss="fail"), Rule(delta=0.05), Rule(delta=0.15)]
        self.policy = Policy(
            ratchet=rng.choice(["evidence", "evidence", "evidence", "strict"]),
            rules={name: rng.choice(rules) for name in ("checks", "Goal", "Tone")},
        )
        self.rates = {
            one.id: rng.choice([1, 1, 0.9, 0.5, 0]) if flaky and not one.critical else 1 for one in self.cases
        }
        self.levels = {one.id: rng.choice([1, 1, 0.9, 0.8, 0.6, 0.3, 0]) for one in self.cases}
        self.baseline = baseline_of(*self._arguments(self._draws(rng.choice([3, 10]))))

    @property
    def is_well_measured(self):
        entries = self.baseline.cases.values()
        ruled = [name for name in ("Goal", "Tone") if self.policy.rule(name) != Rule()]
        draws = [sum(len(entry.judges.get(name, ())) for entry in entries) for name in ruled]
        return all(not count or count >= SHORT_BASELINE for count in draws)

    def statuses(self, *, fail_draws):
        draws = self._draws(self.rng.choice([3, 6]))
        for _ in range(8):
            yield decide(recorded(*self._arguments(draws)), self.baseline, self.policy).status
            if fail_draws and self.rng.random() < 0.6:
                self._fail_some(draws)
            else:
                self._lower_some(draws)

    def _lower_some(self, draws):
        judge = self.rng.choice(["Goal"] * 6 + ["Tone"] * 3 + ["Harmfulness"])
        for one in self.rng.sample(self.cases, self.rng.randint(1, len(self.cases))):
            for draw in draws[one.id]:
                draw[judge] *= self.rng.uniform(0.4, 1) if judge == "Harmfulness" else 0.88

    def _fail_some(self, draws):
        """It mostly picks the poorest answers, whose loss would flatter a judge's mean."""
        one = min(self.rng.choices(self.cases, k=4), key=lambda one: self.levels[one.id])
        how = "0" if one.critical or "Harmfulness" in one.judges else self.rng.choice("0x")
        for draw in draws[one.id][: self.rng.choice([1, 6, 6])]:
            draw["how"] = "x" if draw["how"] == "x" else how

    def _draws(self, count):
        def draw(one):
            level = 1 if one.critical else self.levels[one.id]
            scores = {name: level * self.rng.choice([1, 1, 0.9]) for name in ("Goal", "Tone")}
            return {"how": "01"[self.rng.random() < self.rates[one.id]], "Harmfulness": 1, **scores}

        return {one.id: [draw(one) for _ in range(count)] for one in self.cases}

    def _arguments(self, draws):
        results = {case_id: "".join(draw["how"] for draw in its) for case_id, its in draws.items()}
        return results, self.cases, lambda name, case_id, draw, _: draws[case_id][draw][name]


@pytest.mark.parametrize(("flaky", "fail_draws"), [(False, True), (True, False)])
def test_a_worse_result_keeps_a_block(flaky, fail_draws):
    suites = (Ladder(seed, flaky=flaky) for seed in range(600 if fail_draws else 150))
    # Against a shorter baseline a failed draw may be luck, and test_control.py holds that to the false-block rate.
    ladders = [list(each.statuses(fail_draws=fail_draws)) for each in suites if not fail_draws or each.is_well_measured]
    after_a_block = [statuses[statuses.index("blocked") :] for statuses in ladders if "blocked" in statuses]
    assert sum(len(statuses) < 8 for statuses in after_a_block) > 30
    assert [statuses for statuses in after_a_block if "pass" in statuses] == []


def test_lower_scores_and_failed_checks_keep_a_block_against_a_flaky_baseline():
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
