import csv
import itertools
import json
import math
import subprocess
import sys

import pytest

from evalkit.agents import calls
from evalkit.noise.labels import LabelEntry, labels_path, write_entry
from evalkit.noise.measure import last_study, measure_noise
from evalkit.pipeline.baseline import update_baseline
from evalkit.pipeline.gate import gate
from evalkit.pipeline.noise_notebook import open_study
from evalkit.records.errors import InputError
from evalkit.running.setup import RunOptions
from evalkit.store.files import packaged
from tests.fakes.judge_server import JudgeServer, http

MARKUP = "</script><img src=x onerror=document.title='hacked'> $1 and $2"
CASES = [{"id": name, "input": f"Ask {name}", "judges": ["Helpfulness"]} for name in "abcd"]
AGENT = 'def answer(prompt):\n    return "Gladly."\n'


def traces_text(**outputs):
    lines = [{"case_id": id, "draw": draw, "output": text} for id in outputs for draw, text in enumerate(outputs[id])]
    return "\n".join(map(json.dumps, lines))


@pytest.fixture
def server():
    """It fails rudeness, wavers between 0.25 and 0.75 on a maybe, and passes the rest."""
    wavering = itertools.cycle([0.25, 0.75])

    def answer(request):
        return 0 if "Go away" in request.text else next(wavering) if "Maybe" in request.text else 1

    with JudgeServer(answer) as running:
        yield running


@pytest.fixture
def suite(make_suite, server):
    traces = traces_text(a=["Gladly."], b=["=Gladly."], c=[f"Maybe {MARKUP}"], d=["Go away."])
    files = {"traces.jsonl": traces, "agent.py": AGENT}
    return make_suite(CASES, server.toml() + '[agent]\npython = "agent.py:answer"\n[run]\nconcurrency = 1\n', files)


def add_settings(suite, text):
    (suite / "evalkit.toml").write_text((suite / "evalkit.toml").read_text() + text)


def recorded_study(suite, **options):
    return measure_noise(suite, traces=[suite / "traces.jsonl"], **options)


def label(study, **labels):
    for each in study.saved.traces:
        if word := labels.get(each.trace.case_id):
            write_entry(labels_path(study.suite), "Helpfulness", each.id, each.trace.case_id, LabelEntry(word))


def test_the_command_makes_forty_calls_for_four_traces_and_writes_their_noise(suite, server, run_evalkit, tmp_path):
    finished = run_evalkit("noise", suite, "--traces", suite / "traces.jsonl", "--out", tmp_path / "out", "--no-report")
    saved = json.loads((tmp_path / "out/noise.json").read_text())
    noise = saved["judges"]["Helpfulness"]
    sd = math.sqrt(10 * 0.25**2 / 9 / 4)
    assert (finished.returncode, saved["format"], len(server.requests), saved["cost"]["judge_calls"]) == (0, 1, 40, 40)
    assert (noise["scored"], noise["planned"], noise["mean"], noise["flip_rate"]) == (40, 40, 0.625, 0.125)
    assert (noise["sd"], noise["suite_sd"]) == pytest.approx((sd, sd / 2))
    assert (noise["margin"], noise["agent_sd"]) == (0.19, None)
    assert saved["traces"][2]["scores"] == {"Helpfulness": [0.25, 0.75] * 5}
    assert "Helpfulness: 40 of 40 scored" in finished.stdout
    assert not (tmp_path / "out/report.html").exists()


def test_without_traces_it_scores_fresh_draws_and_after_a_baseline_the_frozen_ones(suite):
    fresh = measure_noise(suite, repeats=3).saved
    assert (fresh.source, len(fresh.traces), fresh.cost.agent_calls, fresh.cost.judge_calls) == ("fresh", 8, 8, 24)
    update_baseline(RunOptions(suite=suite))
    study = measure_noise(suite, repeats=3)
    frozen = study.saved
    assert (frozen.source, len(frozen.traces), frozen.cost.agent_calls, frozen.cost.judge_calls) == ("frozen", 4, 0, 12)
    assert frozen.judges["Helpfulness"].sd == 0 < frozen.judges["Helpfulness"].margin
    assert "no proof" in repr(study)


def test_several_draws_a_case_give_the_agents_noise(suite):
    (suite / "traces.jsonl").write_text(traces_text(a=["Gladly.", "Go away."]))
    study = recorded_study(suite)
    assert study.judges.loc["Helpfulness", "agent_sd"] == pytest.approx(math.sqrt(0.5))
    assert study.scores.groupby("draw").value.mean().tolist() == [1, 0]
    assert "more draws buy more" in repr(study)


def test_missing_scores_are_an_error_and_never_zeros(suite, server, monkeypatch):
    monkeypatch.setattr(calls, "FIRST_WAIT_S", 0.0001)
    server.answer = lambda request: http(500) if "Maybe" in request.text else 1
    study = recorded_study(suite)
    noise = study.saved.judges["Helpfulness"]
    assert (study.exit_code, noise.scored, noise.planned, noise.mean) == (2, 30, 40, 1)
    assert json.loads(study.path.read_text())["judges"]["Helpfulness"]["margin"] is None


def test_at_the_spend_cap_what_was_paid_for_is_saved(suite, server):
    add_settings(suite, "max_calls = 15\n")
    study = recorded_study(suite)
    saved = json.loads(study.path.read_text())
    assert (study.status, len(server.requests), saved["judges"]["Helpfulness"]["scored"]) == ("error", 15, 15)


@pytest.mark.parametrize(
    ("files", "options", "problem"),
    [
        ({}, {"repeats": 1}, "2 or more"),
        ({"evalkit.toml": ""}, {}, r"add a \[judge\]"),
        ({"cases.jsonl": '{"id": "a", "input": "Hi", "expected_trajectory": []}'}, {}, "no case names a judge"),
        ({"traces.jsonl": traces_text(z=["Hi"])}, {}, "none of the traces"),
        ({"labels.jsonl": '{"label": "good"}'}, {}, "labels.jsonl:1"),
    ],
)
def test_bad_input_is_refused_before_any_call(suite, server, files, options, problem):
    for name, text in files.items():
        (suite / name).write_text(text)
    with pytest.raises(InputError, match=problem):
        recorded_study(suite, **options)
    assert server.requests == []


def test_a_filled_in_csv_file_gives_agreement_and_is_not_written_over(suite):
    to_label = recorded_study(suite).path.with_name("to-label.csv")
    rows = list(csv.reader(to_label.read_text(encoding="utf-8-sig").splitlines()))
    assert rows[2][-1] == "'=Gladly."
    for row, verdict in zip(rows[1:], ["pass", "pass", "fail", "fail"], strict=True):
        row[rows[0].index("label")] = verdict
    with to_label.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    (suite / "evalkit.toml").write_text(f'labels = "{to_label}"\n' + (suite / "evalkit.toml").read_text())
    recorded_study(suite)
    agreement = json.loads(recorded_study(suite).path.read_text())["agreement"]["Helpfulness"]
    assert (agreement["both_pass"], agreement["both_fail"], agreement["judge_only_pass"]) == (2, 1, 1)
    assert (agreement["kappa"], agreement["true_positive_rate"], agreement["true_negative_rate"]) == (0.5, 1, 0.5)
    assert [each["case_id"] for each in agreement["disagreements"]] == ["c"]


def test_a_study_that_is_cut_short_leaves_the_complete_one_and_its_report(suite, run_evalkit):
    path = recorded_study(suite, repeats=2).path
    path.with_name("report.html").write_text("<style>.ek {}</style>")
    path.with_name("judge_noise.ipynb").write_text('{"papermill": {}}')
    before = {file: file.read_bytes() for file in path.parent.iterdir() if file.is_file()}
    add_settings(suite, "max_calls = 15\n")
    assert run_evalkit("noise", suite, "--traces", suite / "traces.jsonl").returncode == 2
    assert {file: file.read_bytes() for file in before} == before
    assert json.loads(path.with_name("noise-partial.json").read_text())["judges"]["Helpfulness"]["scored"] == 15


@pytest.mark.parametrize(
    "files",
    [
        {"noise.json": '{"decibels": 40}'},
        {"report.html": "<p>Mine</p>"},
        {"judge_noise.ipynb": '{"cells": []}'},
        {"report.html": "<style>.ek {}</style>", "gate.ipynb": '{"papermill": {}}'},
    ],
)
def test_a_folder_with_anothers_files_is_refused_before_any_call(suite, server, run_evalkit, tmp_path, files):
    (out := tmp_path / "out").mkdir()
    for name, text in files.items():
        (out / name).write_text(text)
    assert run_evalkit("noise", suite, "--traces", suite / "traces.jsonl", "--out", out).returncode == 2
    assert ({file.name: file.read_text() for file in out.iterdir()}, server.requests) == (files, [])


@pytest.mark.parametrize("text", ["name,label\nmine,\n", "trace,judge,label,note\nt1,Helpfulness,,Not sure\n"])
def test_a_file_to_label_that_is_someones_own_or_holds_a_note_is_kept(suite, tmp_path, text):
    (tmp_path / "to-label.csv").write_text(text)
    recorded_study(suite, repeats=2, out=tmp_path)
    assert (tmp_path / "to-label.csv").read_text() == text


def test_a_label_does_not_move_to_the_trace_that_takes_its_place(suite):
    label(recorded_study(suite), a="pass", d="fail")
    (suite / "traces.jsonl").write_text(traces_text(a=["Go away."], d=["Go away."]))
    study = recorded_study(suite)
    assert (study.agreement["Helpfulness"].labels, study.agreement["Helpfulness"].unmatched) == (1, 1)
    assert [finding.code for finding in study.findings] == ["labels_unmatched"]


def test_labels_for_a_misspelt_judge_are_not_dropped_in_silence(suite):
    (suite / "labels.jsonl").write_text('{"case_id": "a", "draw": 0, "judge": "helpfulness", "label": "pass"}')
    (finding,) = recorded_study(suite).findings
    assert (finding.code, '"Helpfulness"' in finding.message) == ("labels_for_unknown_judge", True)


def test_case_and_draw_name_a_recorded_trace_but_never_a_frozen_one(suite):
    (suite / "labels.jsonl").write_text('{"case_id": "a", "draw": 0, "judge": "Helpfulness", "label": "pass"}')
    assert recorded_study(suite).agreement["Helpfulness"].labels == 1
    update_baseline(RunOptions(suite=suite))
    assert measure_noise(suite).agreement["Helpfulness"].labels == 0


def test_min_kappa_holds_the_judge_to_labels_that_outlive_each_baseline(suite):
    add_settings(suite, "[rules.Helpfulness]\nmin_kappa = 0.6\n")
    update_baseline(RunOptions(suite=suite))
    assert gate(suite).status == "error"
    study = recorded_study(suite)
    label(study, a="pass", b="pass", d="fail")
    update_baseline(RunOptions(suite=suite))
    study.path.unlink()
    update_baseline(RunOptions(suite=suite))
    assert gate(suite).status == "pass"
    label(study, b="fail")
    result = gate(suite)
    assert result.status == "inconclusive"
    (finding,) = [each for each in result.verdict.findings if each.code == "kappa_missed"]
    assert (finding.case_ids, "0.400" in finding.message) == (["b"], True)


def test_a_notebook_opens_the_recording_and_then_the_saved_study_without_a_call(suite, server, monkeypatch):
    monkeypatch.chdir(suite)
    recording = open_study()
    assert recording.saved.judge.model == "SmolLM2-1.7B-Instruct"
    assert all(noise.sd > 0 and noise.scored == noise.planned for noise in recording.saved.judges.values())
    assert "This is not your judge" in recording._repr_html_()
    assert server.requests == []
    measured = open_study(traces="traces.jsonl", measure=True)
    assert open_study().saved == measured.saved
    assert len(server.requests) == 40


def test_a_reopened_study_goes_by_todays_rules_and_says_if_the_judge_changed(suite):
    label(recorded_study(suite), a="pass", c="pass", d="fail")
    assert last_study(suite).agreement["Helpfulness"].kappa == 1
    add_settings(suite, "[rules.Helpfulness]\npass_at = 0.9\nmargin = 0.3\n")
    study = last_study(suite)
    noise = study.current.judges["Helpfulness"]
    assert (noise.current_margin, noise.margin, noise.flip_rate, study.findings) == (0.3, 0.19, 0, [])
    assert study.agreement["Helpfulness"].kappa == pytest.approx(0.4)
    (suite / "rubrics").mkdir()
    (suite / "rubrics/Helpfulness.md").write_text("Be strict.")
    study = last_study(suite)
    assert ([each.code for each in study.findings], study.current.judges["Helpfulness"].margin) == (
        ["study_stale"],
        None,
    )


def test_labelled_traces_outlive_their_study_and_are_scored_by_the_next(suite):
    (suite / "agent.py").write_text("import uuid\ndef answer(prompt):\n    return str(uuid.uuid4())\n")
    label(measure_noise(suite, repeats=2), a="pass", b="fail")
    for _ in range(2):
        study = measure_noise(suite, repeats=2)
        assert (len(study.saved.traces), study.agreement["Helpfulness"].labels, study.findings) == (12, 4, [])
        study.path.unlink()


def test_an_agent_whose_draws_are_all_alike_has_no_noise(suite, server):
    scores = itertools.cycle([0.25, 0.25, 0.5, 1, 0.75, 0, 1])
    server.answer = lambda request: next(scores)
    assert measure_noise(suite, repeats=2).saved.judges["Helpfulness"].agent_sd == 0
    (suite / "traces.jsonl").write_text(traces_text(a=["One.", "Two."], b=["One.", "Two."]))
    low, high = recorded_study(suite, repeats=2).saved.judges["Helpfulness"].agent_sd_interval
    assert low == 0 < high


def test_conversations_that_end_alike_have_their_own_labels(suite):
    case = {"id": "a", "turns": ["Hi", "Bye"], "history": [{"role": "user", "content": "Hey"}], "judges": "Helpfulness"}
    (suite / "cases.jsonl").write_text(json.dumps(case))
    agent = "def answer(prompt, session):\n    return 'Bye' if prompt == 'Bye' else f'Hello {session.draw}'\n"
    (suite / "agent.py").write_text(agent)
    study = measure_noise(suite, repeats=2)
    assert len({each.id for each in study.saved.traces}) == 2
    assert "user: Hey\n\nuser: Hi\n\nassistant: Hello 1" in study.path.with_name("to-label.csv").read_text()


def test_plain_papermill_measures_afresh(suite, server, tmp_path):
    notebook = packaged("notebooks") / "judge_noise.ipynb"
    command = [sys.executable, "-m", "papermill", notebook, tmp_path / "out.ipynb", "-p", "suite", suite]
    subprocess.run([*command, "-p", "repeats", "2"], check=True, capture_output=True)
    assert len(server.requests) == 4 * 2 * 2


def test_the_report_draws_its_figures_offline_and_keeps_text_as_text(suite, server, run_evalkit, request):
    study = recorded_study(suite)
    label(study, a="pass", c="fail", d="fail")
    assert run_evalkit("noise", suite, "--traces", suite / "traces.jsonl").returncode == 0
    assert len(server.requests) == 2 * 40
    page = request.getfixturevalue("page")
    page.goto(study.path.with_name("report.html").as_uri())
    page.wait_for_function("document.querySelectorAll('.js-plotly-plot .point').length >= 6")
    text = page.text_content("main")
    assert [part in text for part in ("40 of 40", "The judge is simulated", "1 disagreement", MARKUP)] == [True] * 4
    assert ("hacked" in page.title(), page.locator("main img").count(), page.outside_requests) == (False, 0, [])
    recorded_study(suite)
    assert not study.path.with_name("report.html").exists()
