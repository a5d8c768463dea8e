"""A Python agent or judge may do anything to its process."""

import json

import pytest

CASES = [{"id": "a", "input": "a", "assert": {"must_match": "ok"}, "judges": ["Correctness"]}]
TOML = '[agent]\npython = "agent.py:answer"\n[judge]\npython = "agent.py:score"\n'
WELL_BEHAVED = 'import os\ndef answer(prompt):\n    return "ok"\ndef score(name, case, trace):\n    return 1\n'


def test_changing_the_working_directory_moves_no_file(run_evalkit, make_suite, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    make_suite(CASES, TOML, {"agent.py": f"{WELL_BEHAVED}os.chdir({str(tmp_path / 'elsewhere')!r})\n"})
    for verb, *options in (["baseline"], ["gate", "--out", "g", "--no-report"], ["noise", "--out", "n", "--no-report"]):
        done = run_evalkit(verb, "suite", *options, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
    assert all((tmp_path / name).exists() for name in ("suite/baseline.json", "g/verdict.json", "n/noise.json"))
    assert list((tmp_path / "elsewhere").iterdir()) == []


@pytest.mark.parametrize("status", [0, 1])
def test_ending_the_process_is_neither_a_pass_nor_a_block(run_evalkit, make_suite, status):
    suite = make_suite(CASES, TOML, {"agent.py": WELL_BEHAVED.replace('return "ok"', f"os._exit({status})")})
    done = run_evalkit("gate", suite, "--no-report")
    assert (done.returncode, f"exited with code {status}" in done.stdout) == (2, True)


def test_a_thread_that_never_ends_does_not_keep_the_command_from_ending(run_evalkit, make_suite):
    code = f"{WELL_BEHAVED}import concurrent.futures as c, time\nc.ThreadPoolExecutor().submit(time.sleep, 999)\n"
    assert (
        run_evalkit(
            "gate", make_suite(CASES, TOML, {"agent.py": code.replace('"ok"', '"no"')}), "--no-report"
        ).returncode
        == 1
    )


def test_a_secret_that_a_judge_prints_during_a_noise_study_is_redacted(run_evalkit, make_suite):
    code = WELL_BEHAVED.replace("return 1", 'print("key", os.environ["SHOP_KEY"])\n    return 1')
    done = run_evalkit("noise", make_suite(CASES, TOML, {"agent.py": code}), "--no-report", env={"SHOP_KEY": "x9" * 8})
    assert ("key [REDACTED]" in done.stderr, "x9x9" in done.stdout + done.stderr) == (True, False)


def test_traces_that_no_judge_scored_do_not_pass_as_a_saved_run(run_evalkit, make_suite, tmp_path):
    suite = make_suite(CASES, TOML, {"agent.py": WELL_BEHAVED})
    assert run_evalkit("run", suite, "--out", "drawn", cwd=tmp_path).returncode == 0
    done = run_evalkit("gate", suite, "--from", "drawn", "--no-report", cwd=tmp_path)
    assert (done.returncode, "--traces drawn" in done.stdout) == (2, True)
    assert run_evalkit("gate", suite, "--traces", "drawn", "--no-report", cwd=tmp_path).returncode == 0
    assert json.loads((suite / ".evalkit/gate/verdict.json").read_text())["cost"]["judge_calls"] == 3
