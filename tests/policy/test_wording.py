"""The policy's sentences, held in wording.txt. After a deliberate change: `python -m tests.policy.test_wording`."""

import re
from pathlib import Path

from msgspec.structs import replace

from evalkit.policy import decide
from evalkit.records.policy import Policy, Rule
from evalkit.records.run import CanaryGroup, Run, RunInfo
from evalkit.records.score import JudgeIdentity
from tests.fakes.runs import baseline_of, case, follow, live, recorded

GOLDEN = Path(__file__).with_name("wording.txt")
MANUAL = Path(__file__).parents[2] / "docs" / "reference" / "verdict.md"
TEN = "1" * 10
BOTH = {"a": TEN, "b": TEN}
JUDGED = [case("a", judges=["Goal"]), case("b", judges=["Goal"])]
STRICT = Policy(ratchet="strict")


def scoring(a, b=None):
    return lambda name, case_id, *_: a if case_id == "a" or b is None else b


def using(**amounts):
    return lambda *_: amounts


def goal(**rule):
    return Policy(rules={"Goal": Rule(**rule)})


def about_cases():
    baseline, many = baseline_of(BOTH), [f"case-{number}" for number in range(10)]
    yield recorded({"a": "010000", "b": "111111"}), baseline, Policy()
    yield recorded({"a": "x" * 6, "b": "0" * 6}), baseline, Policy()
    yield recorded({"a": "1111111110", "new": "111"}), baseline, Policy()
    yield recorded(dict.fromkeys(many, "0")), baseline_of(dict.fromkeys(many, TEN)), STRICT
    yield recorded(BOTH | {"new": "110"}), baseline, Policy()
    yield recorded({"a": "000", "b": "111"}, added=["b"]), baseline_of({"a": "111", "b": "000"}), STRICT
    yield recorded({"a": "1"}), baseline_of({"a": "111"}), Policy()
    yield recorded({"a": "1"}), baseline_of({"a": "100"}), Policy()
    yield recorded({"a": "000"}), baseline_of({"a": "0" * 10}), Policy()
    stumbling = live([case("a"), case("b")], baseline, Policy(), lambda _, draw: "1" if draw else "0")
    yield (
        replace(stumbling, draws=[draw for draw in stumbling.draws if draw.case_id == "b" or draw.round == 1]),
        baseline,
        Policy(rules={"checks": Rule(floor=0.8)}),
    )


def about_hard_rules():
    hard = [case("a", critical=True), case("b", judges=["Refusal"]), case("c", critical=True)]
    yield recorded({"a": "110", "b": "011", "c": "11x"}, hard), None, Policy()
    for rescores in ([0, 0, 0, 1, 1], [0, 0, 1, 1, 1]):

        def judge(name, case_id, draw, repeat, rescores=rescores):
            return 1.0 if draw else [0.0, *rescores][repeat]

        run = recorded({"a": "111"}, [case("a", judges=["Harmfulness"])], judge)
        yield follow(run, None, Policy(), judge=judge), None, Policy()
    yield recorded({"a": "1"}, JUDGED[:1], scoring(0.7)), None, goal(floor=0.8, on_miss="hard")
    yield (
        recorded({"a": "1"}, usage=using(latency_s=31)),
        None,
        Policy(rules={"latency": Rule(ceiling=30, on_miss="hard")}),
    )


def about_means():
    baseline = baseline_of(BOTH, JUDGED, scoring(0.94))
    yield recorded(BOTH, JUDGED, scoring(0.7, 0.94)), baseline, goal(delta=0.1)
    yield recorded(BOTH, JUDGED, scoring(0.7996)), baseline, goal(floor=0.8, on_miss="fail")
    yield recorded(BOTH, JUDGED, scoring(0.6, None)), None, goal(delta=0.1)
    yield recorded(BOTH, JUDGED, lambda _, case_id, *__: 0.6 if case_id == "a" else None), baseline, goal(floor=0.99)
    yield recorded({"a": "0" * 10, "b": TEN}, JUDGED), baseline_of(BOTH, JUDGED, scoring(0.4, 1)), goal(floor=0.65)
    cheap = baseline_of(BOTH, usage=lambda _, draw: {"cost_usd": 0.01 + draw % 2 * 0.02})
    yield recorded(BOTH, usage=using(cost_usd=0.04)), cheap, Policy(rules={"cost": Rule(ceiling=0.03, delta=0.5)})
    yield recorded(BOTH, usage=using(cost_usd=0.021)), cheap, Policy(rules={"cost": Rule(ceiling=0.02, delta=0)})


def about_missing_evidence():
    baseline = baseline_of(BOTH, JUDGED)
    yield Run(), None, Policy()
    yield recorded({"a": "11?"}, JUDGED), baseline, Policy()
    yield recorded({"a": "xxx", "b": "xxx"}, JUDGED), baseline, Policy()
    yield recorded(BOTH, JUDGED), baseline, Policy(rules={"cost": Rule(delta=0.5)})
    yield recorded(BOTH, [JUDGED[0], replace(JUDGED[1], asserts=None)], info=RunInfo(no_judges=True)), None, Policy()
    shift = {"traces": 2, "before": 0.9, "after": 0.2, "standard_error": 0.01, "margin": 0.05}
    yield (
        recorded(BOTH, JUDGED, canary=[CanaryGroup(judge="Goal", group="passing", drifted=True, **shift)]),
        baseline,
        Policy(),
    )
    small, large = (JudgeIdentity(model=model, fingerprints={"Goal": model}) for model in ("small", "large"))
    yield recorded(BOTH, JUDGED, info=RunInfo(judge=large)), replace(baseline, judge=small), Policy()


def about_the_control():
    names = ["a", "b", "c", "d"]
    cases, baseline = list(map(case, names)), baseline_of(dict.fromkeys(names, TEN))

    def gate(here, main, cases=cases, baseline=baseline, policy=Policy()):  # noqa: B008
        def agent(scripts):
            return lambda case_id, draw: (script := scripts.get(case_id, "1"))[draw % len(script)]

        return live(cases, baseline, policy, agent(here), main=agent(main)), baseline, policy

    yield gate({"a": "0", "b": "x00"}, {"a": "0"})
    yield gate({"a": "0"}, {"a": "x"})
    yield gate({"a": "0"}, {"a": "0", "b": "0"})
    yield gate({"a": "x"}, {"a": "0"})
    yield gate(*[dict.fromkeys(names, "0001")] * 2)
    yield gate({"a": "000" + "1" * 99}, {})
    yield gate({"new": "0"}, {"new": "0"}, [*cases, case("new")])
    yield gate({"a": "0"}, {"a": "0"}, [case("a", critical=True), *cases[1:]])
    yield gate({"a": "0"}, {"a": "0"}, policy=Policy(rules={"checks": Rule(floor=0.9)}))
    yield gate({"a": "1110"}, {}, baseline=None, policy=Policy(rules={"checks": Rule(delta=0.01)}))
    yield recorded({"a": "0" * 6}, no_control="The agent has a fixed URL."), baseline_of({"a": TEN}), Policy()
    yield recorded({"a": "000", "b": TEN}), baseline_of({"a": "0" * 10, "b": TEN}), Policy()
    yield recorded(BOTH, JUDGED, scoring(0.6, 0.95)), baseline_of(BOTH, JUDGED, scoring(0.95)), Policy()


def wording():
    gates = [*about_cases(), *about_hard_rules(), *about_means(), *about_missing_evidence(), *about_the_control()]
    lines = [
        f"{finding.level} {finding.code}: {finding.text}\n" for gate in gates for finding in decide(*gate).findings
    ]
    return "".join(dict.fromkeys(lines))


def test_the_sentences_are_those_of_the_golden_file():
    assert wording() == GOLDEN.read_text()


def test_the_manual_lists_exactly_the_codes_that_are_worded():
    rows = MANUAL.read_text().partition("## Finding codes")[2].splitlines()
    listed = {code for row in rows if row.startswith("| `") for code in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert listed == set(re.findall(r"(?m)^\w+ (\w+):", wording()))


if __name__ == "__main__":
    GOLDEN.write_text(wording())
