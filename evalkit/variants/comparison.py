"""A comparison of variants: its draws, the record that `compare.json` holds, and the sentence that it ends with."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from evalkit.records.base import Record
from evalkit.records.errors import InputError
from evalkit.records.policy import COST
from evalkit.records.run import Cost, Finding
from evalkit.records.score import Score
from evalkit.records.trace import Trace
from evalkit.records.wording import amount, because, counted, listed
from evalkit.stats.estimates import ratio
from evalkit.variants.experiment import Drawn, Experiment
from evalkit.variants.pairs import Comparer, PairOutcome, ScoreGap, VariantTally
from evalkit.variants.variant import Variant

MOST_CASES_SHOWN = 20


class VariantResult(Record, frozen=True, kw_only=True, omit_defaults=False):
    """How one variant did. `None` is unknown.

    Attributes:
        score: The weighted mean of the cases' pass rates.
        interval: The score's 95% interval.
        cost_usd: What the agent costs for one draw of an average case, without the judge.
        latency_s: How long such a draw takes.
        missing: The draws that have no outcome.
        broke_hard_rule: The cases on which a draw broke a hard rule, which the score counts like any failure.
    """

    score: float | None
    interval: tuple[float, float] | None
    cost_usd: float | None
    latency_s: float | None
    draws: int
    missing: int
    broke_hard_rule: list[str]


class Pair(Record, frozen=True, kw_only=True, omit_defaults=False):
    """How `b` compares with `a`. If that is `unclear`, `more_draws` and `more_usd` are about what it costs to know."""

    a: str
    b: str
    outcome: PairOutcome
    difference: float | None
    interval: tuple[float, float]
    more_draws: int | None
    more_usd: float | None


class Side(Record, frozen=True, kw_only=True):
    """One variant on one case, with a draw that went as most of them did."""

    passes: int
    draws: int
    trace: Trace
    scores: list[Score]
    passed: bool


class CaseDifference(Record, frozen=True, kw_only=True):
    """One case on which the variants differ."""

    case_id: str
    prompt: str
    sides: dict[str, Side]


class Comparison(Record, frozen=True, kw_only=True, omit_defaults=False):
    """The content of `compare.json`. `differences` are the cases on which the variants differ most."""

    started: str
    conclusion: str
    margin: float
    cases: int
    variants: dict[str, VariantResult]
    pairs: list[Pair]
    cost: Cost
    caveats: list[str]
    findings: list[Finding]
    differences: list[CaseDifference]
    most_draws: int | None = None


def compared(trial: Experiment, variants: Sequence[Variant], *, margin: float, draws: int) -> Comparison:
    """Draw the variants until every pair is settled, or no more draws can be had."""
    cases = trial.setup.cases
    comparer = Comparer(np.array([case.weight for case in cases]), margin, draws)
    live = {variant.name: variant for variant in variants if not variant.saved}

    def tallies() -> dict[str, VariantTally]:
        return {variant.name: _tally(trial.drawn(variant), [case.id for case in cases]) for variant in variants}

    async def steps() -> None:
        for variant in sorted(variants, key=lambda variant: variant.saved is not None):
            if not await trial.start(variant):
                raise InputError(f'"{variant.name}" cannot run: {trial.not_running[variant.name]}')
        while plan := comparer.next_draws(tallies(), live):
            for name, counts in plan.items():
                drawn = await trial.draw(live[name], dict(zip((c.id for c in cases), counts.tolist(), strict=True)))
                if all(each.outcome == "lost" for each in drawn):
                    del live[name]

    trial.run(steps)
    final = tallies()
    results = {each.name: _result(trial.drawn(each), final[each.name], comparer) for each in variants}
    prices = {each.name: _price(trial, each) for each in variants}
    pairs = [_pair(a, b, gap, [prices[a], prices[b]]) for (a, b), gap in comparer.gaps(final).items()]
    return Comparison(
        started=trial.setup.run.info.started,
        conclusion=conclusion(results, pairs),
        margin=margin,
        most_draws=draws,
        cases=len(cases),
        variants=results,
        pairs=pairs,
        cost=trial.cost,
        caveats=trial.caveats,
        findings=[*trial.findings, *_findings(trial, variants, results)],
        differences=_differences(trial, variants, final),
    )


def conclusion(variants: dict[str, VariantResult], pairs: list[Pair]) -> str:
    """One sentence, about the variant that leads, or else the cheapest that is as good."""
    scores = {name: each.score for name, each in variants.items() if each.score is not None}
    if len(scores) < 2:
        return f"Nothing could be compared, because {listed([n for n in variants if n not in scores])} had no score."
    best = max(scores, key=scores.__getitem__)
    rivals = {(pair.a if pair.b == best else pair.b): pair for pair in pairs if best in (pair.a, pair.b)}

    def whose(*outcomes: str) -> list[str]:
        return [name for name, pair in rivals.items() if pair.outcome in outcomes]

    clauses = []
    if same := whose("same"):
        rival = min(same, key=lambda name: _or_infinite(variants[name].cost_usd))
        bound = counted(math.ceil(round(100 * max(map(abs, rivals[rival].interval)), 6)), "point")
        cheap, other = sorted([rival, best], key=lambda name: _or_infinite(variants[name].cost_usd))
        clauses.append(f"{_name(cheap)} is as good as {_name(other)} within {bound}{_at(variants, cheap, other)}")
    if beaten := whose("better", "worse"):
        lead = min(abs(rivals[name].difference or 0) for name in beaten)
        by = f"by {counted(round(100 * lead), 'point')}{' or more' if beaten[1:] else ''}"
        price = "" if same or beaten[1:] else _at(variants, best, beaten[0])
        clauses.append(f"{_name(best)} is better than {listed([*map(_name, beaten)])} {by}{price}")
    if unclear := whose("unclear"):
        closest = max((rivals[name] for name in unclear), key=lambda pair: _or_infinite(pair.more_draws))
        whether = f"whether {_name(best)} is better than {listed([*map(_name, unclear)])}"
        clauses.append(f"{'it' if clauses else 'It'} is unclear {whether}, and {to_know(closest)}")
    return "; ".join(clauses).replace("the working tree", "The working tree", clauses[0].startswith("the work")) + "."


def to_know(pair: Pair) -> str:
    """What would settle an `unclear` pair."""
    if pair.more_draws is None:
        return "too many scores are missing to tell"
    price = f" ({amount(round(pair.more_usd, 2) or pair.more_usd, COST)})" if pair.more_usd else ""
    return f"about {counted(pair.more_draws, 'more draw')}{price} would tell"


def _name(name: str) -> str:
    return "the working tree" if name == "." else name


def _or_infinite(value: float | None) -> float:
    return math.inf if value is None else value


def _at(variants: dict[str, VariantResult], name: str, other: str) -> str:
    own, theirs = variants[name].cost_usd, variants[other].cost_usd
    if own is None or not theirs:
        return ""
    share = own / theirs
    price = f"{share:.1f} times the" if share >= 2 else "the same" if round(share, 2) == 1 else f"{share:.0%} of the"
    return f", at {price} cost"


def _tally(drawn: list[Drawn], ids: list[str]) -> VariantTally:
    """A crash is a failure, unless the variant never answered: it then has a fault in its setup, and no score."""
    has_answered = any(each.outcome not in ("crash", "lost") for each in drawn)
    rows = {"pass": 0, "fail": 1, "unscored": 2, "lost": 3, "crash": 1 if has_answered else 3}
    counts, columns = np.zeros((4, len(ids)), dtype=np.int64), {case: index for index, case in enumerate(ids)}
    for each in drawn:
        counts[rows[each.outcome], columns[each.draw.case_id]] += 1
    return VariantTally(*counts)


def _result(drawn: list[Drawn], tally: VariantTally, comparer: Comparer) -> VariantResult:
    def mean(amount_of: str) -> float | None:
        """Over cases first, since some were drawn more often than others."""
        by_case = defaultdict(list)
        for each in drawn:
            if each.outcome not in ("crash", "lost"):
                by_case[each.draw.case_id].append(getattr(each.draw, amount_of))
        is_known = by_case and not any(None in values for values in by_case.values())
        return round(fmean(map(fmean, by_case.values())), 10) if is_known else None

    score, interval = comparer.score(tally) or (None, None)
    return VariantResult(
        score=score,
        interval=interval,
        cost_usd=mean("cost_usd"),
        latency_s=mean("latency_s"),
        draws=len(drawn),
        missing=len(drawn) - int(tally.known.sum()),
        broke_hard_rule=list(dict.fromkeys(each.draw.case_id for each in drawn if each.broke_hard_rule)),
    )


def _price(trial: Experiment, variant: Variant) -> float | None:
    """What one more draw would cost, with its judge and its simulated user as far as their prices are known."""
    run = trial.run_of(variant)
    known = [draw.cost_usd for draw in run.draws if draw.cost_usd is not None]
    return fmean(known) + ((run.cost.judge_usd or 0) + (run.cost.user_usd or 0)) / len(run.draws) if known else None


def _pair(a: str, b: str, gap: ScoreGap, prices: list[float | None]) -> Pair:
    known = [price for price in prices if price is not None]
    usd = round(gap.more_draws * fmean(known), 6) if gap.more_draws and known == prices else None
    return Pair(a=a, b=b, more_usd=usd, **gap._asdict())


def _findings(trial: Experiment, variants: Sequence[Variant], results: dict[str, VariantResult]) -> list[Finding]:
    findings = []
    for variant in variants:
        result, crashes = results[variant.name], [each.draw for each in trial.drawn(variant) if each.outcome == "crash"]
        if crashes:
            opening = f'"{variant.name}" crashed on {len(crashes):,} of {counted(result.draws, "draw")}'
            findings.append(Finding(code="agent_crashed", level="warning", message=because(opening, crashes[0].error)))
        if ids := result.broke_hard_rule:
            message = f'"{variant.name}" broke a hard rule on {listed(ids)}, so the gate would block it.'
            findings.append(Finding(code="hard_rule_broken", level="warning", message=message, case_ids=ids))
    is_capped = any(finding.code == "spend_cap" for finding in trial.findings)
    if sum(each.score is not None for each in results.values()) < 2 and not is_capped:
        findings.append(Finding(code="nothing_compared", level="error", message="Fewer than two variants had a score."))
    return findings


def _differences(
    trial: Experiment, variants: Sequence[Variant], tallies: dict[str, VariantTally]
) -> list[CaseDifference]:
    cases, known = trial.setup.cases, np.array([tally.known for tally in tallies.values()])
    rates = ratio([tally.passes for tally in tallies.values()], known)
    low, high = rates.min(0, where=known > 0, initial=1), rates.max(0, where=known > 0, initial=0)
    telling = np.where(high - low >= 0.25, (high - low) * np.sqrt(known.sum(0)), 0)
    shown = [index for index in np.argsort(-telling, kind="stable")[:MOST_CASES_SHOWN].tolist() if telling[index]]
    sides: dict[int, dict[str, Side]] = {index: {} for index in shown}
    for row, variant in enumerate(variants):
        tally, drawn, scores = tallies[variant.name], trial.drawn(variant), trial.run_of(variant).scores
        traces = {(trace.case_id, trace.draw): trace for trace in trial.traces(variant)}
        for index in filter(tally.known.__getitem__, shown):
            passed = bool(rates[row, index] > (low[index] + high[index]) / 2)
            like_most = (each.draw for each in drawn if each.outcome in (("pass",) if passed else ("fail", "crash")))
            key = next((draw.case_id, draw.draw) for draw in like_most if draw.case_id == cases[index].id)
            sides[index][variant.name] = Side(
                passes=int(tally.passes[index]),
                draws=int(tally.known[index]),
                trace=traces[key],
                scores=[score for score in scores if (score.case_id, score.draw) == key and score.status == "scored"],
                passed=passed,
            )
    return [CaseDifference(case_id=cases[index].id, prompt=cases[index].prompt, sides=sides[index]) for index in shown]
