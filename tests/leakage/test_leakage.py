import json
import re
import subprocess
from collections import Counter

import numpy as np
import pytest

from evalkit.leakage.signs import held_out_ids, leakage_findings
from evalkit.pipeline.gate import gate
from evalkit.records.baseline import Baseline, BaselineEntry
from evalkit.records.case import Asserts, Case
from evalkit.records.run import Run, RunInfo
from evalkit.records.score import Score
from evalkit.records.settings import GateSettings, Settings, Suite
from evalkit.records.trace import Draw
from evalkit.store.suite import read_suite, write_baseline

LAMP = "The lamp from order A-1204 flickers. I would like a refund."
LONG = (
    "Our warehouse in Leipzig received two pallets of ceramic tiles on Monday, but the delivery note lists three, "
    "and the driver refused to amend it before leaving, so please open a claim with the carrier."
)
JANUARY = "2026-01-15T03:17:00+00:00"


def cases_for(*prompts, **keys):
    return [{"id": f"c{n}", "input": text, "assert": {"contains": "x"}, **keys} for n, text in enumerate(prompts)]


def figures_in(finding):
    return re.findall(r"\d+(?:\.\d+)?", finding.message)


def in_files(folder):
    suite = read_suite(folder)
    return leakage_findings(suite, Run(cases=suite.cases), suite.settings.policy)


@pytest.mark.parametrize(
    ("prompt", "pasted"),
    [
        (LAMP, LAMP),
        (LAMP, "> THE LAMP from order\r\n> a‑1204 *flickers* — I would\r\n> like a refund!"),
        (LAMP, json.dumps({"example": LAMP.replace(" I ", "\nI ")})),
        (LONG, f"For example: {LONG[40:150]}..."),
        ("Where is order A-3055?", "User: where is order A-3055"),
        ("Können Sie die Bestellung früher liefern?", json.dumps("Können Sie die Bestellung früher liefern?")),
        ("我上周买的台灯一直闪烁，我想申请退款。", "例如：我上周买的台灯\n一直闪烁 我想申请退款"),
        ("मेरा ऑर्डर अभी तक नहीं पहुँचा, कृपया पैसे लौटाइए", "मेरा ऑर्डर अभी तक\nनहीं पहुँचा कृपया पैसे लौटाइए।"),
    ],
)
def test_a_pasted_case_is_found_however_it_was_wrapped(make_suite, prompt, pasted):
    folder = make_suite(cases_for("Is the blue kettle in stock?", prompt), files={"prompt.md": f"Be kind.\n{pasted}\n"})
    (finding,) = in_files(folder)
    assert (finding.code, finding.level, finding.case_ids) == ("case_copied", "warning", ["c1"])
    assert finding.message.split()[0] == "prompt.md"


@pytest.mark.parametrize(
    "phrase",
    [
        "Hello",
        "Cancel my order",
        "What are your opening hours?",
        "How can I help you today?",
        "I'm sorry, but I can't help with that request.",
        "¿En qué puedo ayudarte hoy?",
        "营业时间是什么？",
    ],
)
def test_a_short_or_common_phrase_is_no_leak(make_suite, phrase):
    assert in_files(make_suite(cases_for(phrase), files={"prompt.md": f"Say: {phrase}"})) == []


def test_a_few_shared_words_and_a_template_that_many_cases_use_are_no_leak(make_suite):
    prompts = [f"{LONG} Claim {n}." for n in range(3)]
    assert in_files(make_suite(cases_for(*prompts, LAMP), files={"prompt.md": f"{LONG} The lamp from order"})) == []


def test_a_reference_is_searched_for_too(make_suite):
    folder = make_suite(cases_for("Hi", reference=LAMP), files={"system_prompt.txt": LAMP})
    assert in_files(folder)[0].case_ids == ["c0"]


def test_rules_files_at_the_repository_root_are_searched_without_being_named(make_suite, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    files = {"../AGENTS.md": LAMP, "../.cursor/rules/a/b.mdc": LAMP, "../README.md": LAMP, "prompts.txt": LAMP}
    found = in_files(make_suite(cases_for(LAMP), files=files))
    assert [finding.message.split()[0] for finding in found] == [".cursor/rules/a/b.mdc", "AGENTS.md"]


@pytest.mark.parametrize("pattern", ["src/bot.py", "src", "**/*.py", "**.py", "*", ".", "{folder}/src/*.py"])
def test_agent_files_add_to_the_search_but_never_the_suites_own(make_suite, tmp_path, pattern):
    toml = f'[gate]\nagent_files = ["{pattern.format(folder=tmp_path / "suite")}"]'
    files = {"src/bot.py": f"EXAMPLE = {LAMP!r}", ".evalkit/gate/run.json": LAMP}
    (finding,) = in_files(make_suite(cases_for(LAMP), toml, files))
    assert (finding.code, finding.message.split()[0]) == ("case_copied", "src/bot.py")


def test_a_named_file_that_is_missing_or_unreadable_is_reported(make_suite):
    folder = make_suite(cases_for(LAMP), '[gate]\nagent_files = ["gone.md", "wide.md"]')
    (folder / "wide.md").write_text(LAMP, encoding="utf-16")
    missing, unreadable = in_files(folder)
    assert (missing.code, "gone.md" in missing.message) == ("agent_files_unmatched", True)
    assert (unreadable.code, "wide.md" in unreadable.message) == ("agent_file_unreadable", True)


def suite_with(before, folder, *, held_out=0.0, judge=None, extra=()):
    """`before` has each case's scores on main: from `judge`, or else from the checks."""
    keys = {"asserts": Asserts(contains=["x"]), "judges": [judge] if judge else []}
    cases = [Case(id=f"c{n}", prompt="p", **keys) for n in range(len(before))]
    entries = {
        case.id: BaselineEntry(
            fingerprint=case.fingerprint,
            checks=[1] * len(scores) if judge else list(scores),
            judges={judge: scores} if judge else {},
        )
        for case, scores in zip(cases, before, strict=True)
    }
    entries |= {case.id: BaselineEntry(fingerprint=case.fingerprint, checks=[1]) for case in extra}
    settings = Settings(gate=GateSettings(held_out=held_out))
    return Suite(
        folder=folder, agent_folder=folder, settings=settings, cases=[*cases, *extra], baseline=Baseline(cases=entries)
    )


def findings_on(suite, now, *, evaluator="checks", tier=None):
    """`now` maps each case that ran to its scores."""
    rows = [(case_id, draw, value) for case_id, values in now.items() for draw, value in enumerate(values)]
    run = Run(
        info=RunInfo(started=JANUARY, tier=tier),
        cases=[case for case in suite.cases if case.id in now],
        draws=[Draw(case_id=case_id, draw=draw) for case_id, draw, _ in rows],
        scores=[Score(case_id=c, draw=d, evaluator=evaluator, status="scored", value=float(v)) for c, d, v in rows],
    )
    return leakage_findings(suite, run, suite.settings.policy)


def every_case(suite, scores):
    return {case.id: scores for case in suite.cases}


def test_a_jump_to_perfect_on_cases_that_failed_on_main_warns(tmp_path):
    suite = suite_with([[1, 0] * 5] * 4 + [[1] * 10] * 4, tmp_path)
    (finding,) = findings_on(suite, every_case(suite, [1, 1, 1]))
    assert finding.level == "warning"
    assert (finding.code, "checks" in finding.message) == ("score_jump", True)
    assert "c0, c1, c2 and c3" in finding.message


def test_a_judge_that_jumps_to_perfect_warns_although_every_draw_passed_before(tmp_path):
    suite = suite_with([[0.8] * 10] * 5, tmp_path, judge="Helpfulness")
    (finding,) = findings_on(suite, every_case(suite, [1.0]), evaluator="Helpfulness")
    assert (finding.code, "Helpfulness" in finding.message) == ("score_jump", True)


def test_one_stray_failure_does_not_hide_a_jump(tmp_path):
    suite = suite_with([[1, 0] * 5] * 40, tmp_path)
    assert findings_on(suite, every_case(suite, [1, 1, 1]) | {"c0": [1, 0, 1]})


def test_mending_two_cases_or_a_lucky_run_is_no_jump(tmp_path):
    mended = suite_with([[0] * 10] * 2 + [[1] * 10] * 8, tmp_path)
    assert findings_on(mended, every_case(mended, [1, 1, 1])) == []
    lucky = suite_with([[0] + [1] * 9] * 5, tmp_path)
    assert findings_on(lucky, every_case(lucky, [1, 1, 1])) == []


def test_an_unchanged_agent_is_warned_of_in_at_most_3_runs_in_100(tmp_path):
    rng, warned = np.random.default_rng(1), 0
    for _ in range(100):
        rates = rng.choice([1, 0.95, 0.8], 24, p=[0.6, 0.3, 0.1])[:, None]
        suite = suite_with((rng.random((24, 10)) < rates).astype(int).tolist(), tmp_path, held_out=0.25)
        now = {f"c{n}": row for n, row in enumerate((rng.random((24, 3)) < rates).tolist())}
        warned += any(finding.level == "warning" for finding in findings_on(suite, now))
    assert warned <= 3


def test_held_out_cases_stay_for_a_month_and_all_get_a_turn(tmp_path):
    suite = suite_with([[1]] * 20, tmp_path, held_out=0.25)
    assert held_out_ids(suite, "2026-01-01") == held_out_ids(suite, "2026-01-31")
    turns = Counter(case_id for month in range(1, 5) for case_id in held_out_ids(suite, f"2026-0{month}-01"))
    assert turns == {case.id: 1 for case in suite.cases}


def test_adding_a_case_swaps_at_most_one_held_out_case(tmp_path):
    before, after = (held_out_ids(suite_with([[1]] * n, tmp_path, held_out=0.25), JANUARY) for n in (40, 41))
    assert len(before - after) <= 1


def test_a_case_under_a_hard_rule_or_in_another_tier_is_never_held_out(tmp_path):
    guarded = [
        Case(id="critical", prompt="p", critical=True),
        Case(id="forbidden", prompt="p", forbidden_tools=["rm"]),
        Case(id="safety", prompt="p", judges=["Refusal"]),
        Case(id="slow", prompt="p", tier="nightly"),
    ]
    suite = suite_with([[1]] * 4, tmp_path, held_out=0.5, extra=guarded)
    assert held_out_ids(suite, "2026-01-01") | held_out_ids(suite, "2026-02-01") == {"c0", "c1", "c2", "c3"}


def test_a_pull_request_says_how_many_cases_it_left_out_but_not_which(tmp_path):
    suite = suite_with([[1] * 10] * 20, tmp_path, held_out=0.25)
    held = held_out_ids(suite, JANUARY)
    (note,) = findings_on(suite, {case.id: [1] for case in suite.cases if case.id not in held}, tier="pr")
    assert (note.code, figures_in(note)[:2]) == ("held_out_not_run", ["5", "20"])
    assert note.case_ids == []


@pytest.mark.parametrize("baseline_took_the_gains_in", [False, True])
def test_gains_that_stop_at_the_held_out_cases_warn(tmp_path, baseline_took_the_gains_in):
    suite = suite_with([[1, 0] * 5] * 20, tmp_path, held_out=0.25)
    held = held_out_ids(suite, JANUARY)
    now = {case.id: [1, 0] * 2 if case.id in held else [1] * 4 for case in suite.cases}
    if baseline_took_the_gains_in:
        suite = suite_with(list(now.values()), tmp_path, held_out=0.25)
    (finding,) = findings_on(suite, now)
    assert finding.level == "warning"
    assert (finding.code, figures_in(finding)[:3]) == ("held_out_gap", ["5", "0.50", "15"])


def test_a_share_too_small_to_hold_anything_out_is_reported(tmp_path):
    suite = suite_with([[1]] * 4, tmp_path, held_out=0.1)
    (finding,) = findings_on(suite, every_case(suite, [1]))
    assert (finding.code, figures_in(finding)[-1]) == ("none_held_out", "4")


def test_the_gate_passes_with_a_warning_and_only_the_pr_tier_leaves_cases_out(make_suite):
    cases = cases_for(LAMP, "b", "c", "d")
    lines = [json.dumps({"case_id": case["id"], "output": "x"}) for case in cases for _ in range(10)]
    folder = make_suite(cases, "[gate]\nheld_out = 0.25", {"prompt.md": LAMP, "t.jsonl": "\n".join(lines)})
    entries = {
        case.id: BaselineEntry(fingerprint=case.fingerprint, checks=[1] * 10) for case in read_suite(folder).cases
    }
    write_baseline(folder, Baseline(cases=entries), [])
    whole = gate(folder, traces=[folder / "t.jsonl"])
    assert (whole.status, len(whole.run.cases)) == ("pass", 4)
    assert whole.verdict.warnings[0].startswith("prompt.md holds text from 1 case")
    part = gate(folder, traces=[folder / "t.jsonl"], tier="pr")
    assert (part.status, len(part.run.cases)) == ("pass", 3)
    assert "Held out this month and not run: 1 of 4 cases" in (part.out / "summary.md").read_text()
