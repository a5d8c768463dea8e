"""Simulated agents, each case with a true pass rate, taken through the evidence ratchet."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from evalkit.policy.score_table import ScoreTable, totals_of
from evalkit.stats.ratchet import ROUNDS, Ratchet

SHARED = Path(__file__).resolve().parents[3] / "shared"


class Played(NamedTuple):
    """One value a run, or for `blame` one a case. `draws` is the mean over cases."""

    blocked: np.ndarray
    blame: np.ndarray
    draws: np.ndarray
    rounds: np.ndarray


def ratchet_for(passes, draws=10, false_block_rate=0.02, **options):
    return Ratchet(passes, draws, false_block_rate=false_block_rate, **options)


def play(ratchet, rates, rng, draws="auto"):
    """One run for each row of true pass rates."""
    rates = np.atleast_2d(rates)
    if draws != "auto":
        look = ratchet.decide_fixed(rng.binomial(draws, rates), draws)
        return Played(look.blocked, look.blame, np.full(len(rates), draws), np.ones(len(rates)))

    passes, drawn = np.zeros(rates.shape, int), np.zeros(rates.shape, int)
    blocked, blame, rounds = np.zeros(len(rates), bool), np.zeros(rates.shape, bool), np.zeros(len(rates))
    going, wanted = np.arange(len(rates)), ratchet.first_draws()
    for round in range(1, ROUNDS + 1):
        passes[going] += rng.binomial(wanted, rates[going])
        drawn[going] += wanted
        look = ratchet.look(passes[going], drawn[going], round)
        blocked[going], blame[going], rounds[going] = look.blocked, look.blame, round
        going, wanted = going[~look.settled], look.next_draws[~look.settled]
        if not len(going):
            return Played(blocked, blame, drawn.mean(-1), rounds)
    raise AssertionError("a run was not settled by the last round")


def totals_of_draws(reference, draws, evaluator, scores):
    """One round for the simulator, with `draws` shaped (runs, cases). `scores(runs, cases)` gives one score a draw."""
    run, case = np.divmod(np.repeat(np.arange(draws.size), draws.ravel()), draws.shape[1])
    values = dict.fromkeys(["checks", "forbidden_tools"], np.ones(len(case))) | {evaluator: scores(run, case)}
    nothing = np.zeros(len(case), bool)
    table = ScoreTable(case, nothing, values, dict.fromkeys(values, nothing))
    return totals_of(table, reference.rules, reference.marks, [], run, len(draws))


def false_block_share(true_rates, baseline_draws, rng, *, baselines, runs=1, draws="auto", false_block_rate=0.02):
    """How often an unchanged agent is blocked, over fresh baselines. `true_rates()` makes a suite."""
    blocked = []
    for _ in range(baselines):
        rates = true_rates()
        ratchet = ratchet_for(rng.binomial(baseline_draws, rates), baseline_draws, false_block_rate)
        blocked.append(play(ratchet, np.tile(rates, (runs, 1)), rng, draws).blocked)
    return np.mean(blocked)


def load_scenarios(shared=SHARED):
    """The suites, changes and rival rules of gate_rules.py, which lies beside the corpus."""
    return SimpleNamespace(**runpy.run_path(str(shared / "gate_rules.py")))


def scenario_runs(scenarios, suite, runs, rng):
    """For each run, the true rates on main, a baseline's passes, and the true rates under each change."""
    for _ in range(runs):
        main = scenarios.suite(suite, rng)
        changed = np.array([scenarios.change(change, main, rng) for change in scenarios.CHANGES])
        yield main, rng.binomial(scenarios.BASE_DRAWS, main), changed
