"""Floors and deltas that keep the whole policy within a chosen false-block rate."""

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from evalkit.policy.decision import Terms
from evalkit.policy.rates import Simulated, simulate, terms_to_simulate, usual_runs
from evalkit.policy.simulation import Imitation
from evalkit.records.baseline import Baseline
from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.policy import Policy, Rule
from evalkit.records.score import CHECKS
from evalkit.stats.estimates import estimate, ratio

_WIDTHS = (2.0, 2.5, 3.0, 4.0, 6.0, 10.0)  # a delta, in standard errors of the change between two unchanged runs
_LOWEST_RATE = 0.001


def suggest(
    cases: Sequence[Case], baseline: Baseline | None, policy: Policy, *, false_block_rate: float = 0.02, seed: int = 0
) -> Policy:
    """The policy with the tightest floors and deltas found to meet `false_block_rate`, in simulation.

    Hard rules, cost and latency stay as they are. The ratchet's own rate is lowered if it leaves no room.
    """
    terms = terms_to_simulate(cases, baseline, policy)

    def unchanged(trial: Policy) -> Simulated:
        return simulate(Imitation(terms_to_simulate(cases, baseline, trial)), None, usual_runs(cases), seed)

    ratchet_rate = max(min(policy.false_block_rate, false_block_rate), _LOWEST_RATE)
    for rate in (ratchet_rate, max(ratchet_rate / 2, _LOWEST_RATE), max(ratchet_rate / 4, _LOWEST_RATE)):
        for width in _WIDTHS:
            lines = dict(_lines(terms, width))
            trial = replace(policy, false_block_rate=rate, rules=policy.rules | lines)
            found = unchanged(trial)
            if found.blocked <= false_block_rate:
                return trial
            if not lines.keys() & found.by_rule.keys():
                break  # wider lines cannot help
    cause, share = next(iter(found.by_rule.items()))
    raise InputError(
        f"No floors and deltas can meet a false-block rate of {false_block_rate:.1%}: an unchanged agent is blocked in "
        f"{share:.1%} of runs by the {cause} alone. Relax that, make the agent steadier, or choose a higher rate."
    )


def _lines(terms: Terms, width: float) -> Iterator[tuple[str, Rule]]:
    """The floor lies two deltas under main, so that it stops a slide of small steps and the delta a sudden one."""
    for name in [CHECKS, *terms.rules.judges]:
        sums, rule = terms.main.sums[name], terms.policy.rule(name)
        if terms.policy.is_hard(name) or not sums.count.any():
            continue
        on_main = estimate(sums, terms.rules.weights, sums.variances)
        run_over_baseline = ratio(terms.main.draws, terms.first_draws)
        in_a_run = estimate(sums, terms.rules.weights, sums.variances * run_over_baseline)
        delta = (
            math.ceil(round(100 * max(width * math.hypot(on_main.error, in_a_run.error), rule.margin, 0.01), 6)) / 100
        )
        floor = math.floor(round(100 * (float(on_main.mean) - 2 * delta), 6)) / 100
        yield name, replace(rule, floor=floor if floor > 0 else None, delta=min(delta, 1.0))
