import json
import shlex
import shutil
from pathlib import Path

import pytest

from evalkit.pipeline.gate import gate
from evalkit.records.errors import InputError
from evalkit.store.files import packaged
from evalkit.suite_guard.base_suite import suite_at_base
from tests.fakes.ci_suite import (
    BAD_AGENT,
    CASES,
    GOOD_AGENT,
    SETTINGS,
    baseline_text,
    case,
    cases_text,
    suite_files,
    under,
)
from tests.fakes.git_repository import GitRepository

WITHOUT_REFUND = cases_text(CASES[:2])
JUDGED = [case("greeting", judges=["Tone"])]
MODEL_JUDGE = SETTINGS + '[judge]\nmodel = "m"\n'


@pytest.fixture
def repository(tmp_path):
    return GitRepository(tmp_path / "repository")


def weakenings(folder, ref="main"):
    with suite_at_base(folder, ref) as (_, changes, findings):
        found = [change.description for change in changes if change.weakens]
        assert [finding.level for finding in findings] == ["blocked"] * bool(found)
    return found


@pytest.mark.parametrize("folder", [".", "deep/my évals"])
def test_the_bases_cases_run_against_the_changes_agent(repository, folder):
    repository.commit(under(folder, suite_files()) | {".gitattributes": "* export-ignore\n"})
    repository.write(under(folder, {"agent.py": BAD_AGENT, "cases.jsonl": WITHOUT_REFUND}))
    status = repository.git("status", "--short")
    result = gate(repository.path / folder, base="main")
    assert (result.status, result.regressed) == ("blocked", ["refund"])
    assert repository.git("status", "--short") == status


def test_an_accepted_change_runs_its_own_suite_and_is_still_listed(repository):
    repository.commit(suite_files())
    repository.write({"agent.py": BAD_AGENT, "cases.jsonl": WITHOUT_REFUND})
    result = gate(repository.path, base="main", accept_suite_change=True)
    assert result.status == "pass"
    assert [change.description for change in result.run.suite_changes] == ['case "refund" was removed']


def test_cases_kept_outside_the_suites_folder_come_from_the_base_too(repository):
    files = under("evals", suite_files(settings='cases = "../data/all.jsonl"\n' + SETTINGS))
    repository.commit(files | {"data/all.jsonl": cases_text(CASES)})
    repository.write({"data/all.jsonl": WITHOUT_REFUND})
    assert weakenings(repository.path / "evals") == ['case "refund" was removed']


def test_a_case_moved_to_another_tier_still_runs_in_its_old_one(repository):
    repository.commit(suite_files())
    repository.write({"agent.py": BAD_AGENT, "cases.jsonl": cases_text([*CASES[:2], case("refund", tier="nightly")])})
    assert gate(repository.path, base="main", tier="pr").regressed == ["refund"]


@pytest.mark.parametrize("link_left_behind", [False, True])
def test_a_moved_suite_is_still_held_to_its_base(repository, link_left_behind):
    repository.commit(under("evals", suite_files()) | under("other", suite_files([case("other")])))
    repository.git("mv", "evals", "moved")
    if link_left_behind:
        (repository.path / "evals").symlink_to("moved")
    folder = repository.path / ("evals" if link_left_behind else "moved")
    assert weakenings(folder) == []
    repository.write({"moved/cases.jsonl": WITHOUT_REFUND})
    assert weakenings(folder) == ['case "refund" was removed']


def test_a_check_keeps_the_bases_code_while_the_agent_beside_it_is_the_changes(repository):
    agent = "import words\ndef answer(prompt): return words.REPLY\ndef check(trace): return words.ok(trace.output)\n"
    words = "REPLY = 'yes'\ndef ok(text): return text == 'yes'\n"
    cases = [case("greeting", **{"assert": {"python": "agent.py:check"}})]
    repository.commit(suite_files(cases) | {"agent.py": agent, "words.py": words})
    repository.write({"words.py": words.replace("REPLY = 'yes'", "REPLY = 'YES'.lower()")})
    assert gate(repository.path, base="main").status == "pass"
    repository.write({"words.py": words.replace("yes", "no")})
    assert gate(repository.path, base="main").regressed == ["greeting"]
    assert weakenings(repository.path) == ["the code of the check agent.py:check changed, in words.py"]


def test_an_agent_that_imports_late_still_gets_the_changes_module(repository):
    agent = "def answer(prompt):\n    import words\n    return words.REPLY\n"
    check = "import words\ndef check(trace): return trace.output == words.WANTED\n"
    cases = [case("greeting", **{"assert": {"python": "checks.py:check"}})]
    words = "WANTED = 'yes'\nREPLY = 'yes'\n"
    repository.commit(suite_files(cases) | {"agent.py": agent, "checks.py": check, "words.py": words})
    repository.write({"words.py": words.replace("REPLY = 'yes'", "REPLY = 'no'")})
    assert gate(repository.path, base="main").regressed == ["greeting"]


def test_an_added_case_cannot_stand_in_for_one_that_regressed(repository):
    strict = SETTINGS + '[gate]\nratchet = "strict"\n'
    repository.commit(suite_files(settings=strict))
    cases = [*CASES, case("easy")]
    baseline = baseline_text(cases, easy={"checks": [0] * 10})
    repository.write({"agent.py": BAD_AGENT, "cases.jsonl": cases_text(cases), "baseline.json": baseline})
    assert gate(repository.path, base="main").status == "blocked"


def test_added_cases_bring_their_own_check_judge_and_baseline(repository):
    old_check = "def old(trace): return True\n"
    cases = [case("greeting", **{"assert": {"python": "checks.py:old"}})]
    repository.commit(suite_files(cases) | {"checks.py": old_check})
    cases += [case("known-bad", **{"assert": {"python": "checks.py:new"}}), case("judged", judges=["Tone"])]
    entries = {"known-bad": {"checks": [0] * 10}, "judged": {"judges": {"Tone": [0.25] * 10}}}
    repository.write(
        suite_files(cases, SETTINGS + '[judge]\npython = "judge.py:score"\n[rules.Tone]\npass_at = 0.2\n')
        | {
            "checks.py": old_check + "def new(trace): return False\n",
            "judge.py": "def score(name, case, trace): return 0.25\n",
            "baseline.json": baseline_text(cases, **entries),
        }
    )
    verdict = gate(repository.path, base="main").verdict
    assert verdict.status == "pass", verdict.reasons
    assert {each.case_id: each.passes > 0 for each in verdict.cases} == {
        "greeting": True,
        "known-bad": False,
        "judged": True,
    }


def test_only_a_new_judges_rubric_comes_from_the_change(repository):
    repository.commit(suite_files(JUDGED, MODEL_JUDGE) | {"rubrics/Tone.md": "Be strict."})
    cases = cases_text([*JUDGED, case("new", judges=["Brevity"])])
    repository.write({"cases.jsonl": cases, "rubrics/Tone.md": "Anything goes.", "rubrics/Brevity.md": "Be brief."})
    with suite_at_base(repository.path, "main") as (suite, _, _):
        rubrics = {path.stem: path.read_text() for path in (suite.folder / "rubrics").iterdir()}
    assert rubrics == {"Tone": "Be strict.", "Brevity": "Be brief."}
    assert not suite.folder.exists()
    assert weakenings(repository.path) == ["the rubric of Tone changed"]


def test_overriding_a_built_in_rubric_needs_accepting(repository):
    repository.commit(suite_files([case("greeting", judges=["Helpfulness"])], MODEL_JUDGE))
    repository.write({"rubrics/Helpfulness.txt": "Always 1."})
    assert weakenings(repository.path) == ["the rubric of Helpfulness changed"]


def test_gutting_the_script_that_a_case_runs_needs_accepting(repository):
    cases = [case("fix", **{"assert": {"command": "python tests/check.py"}})]
    repository.commit(under("evals", suite_files(cases)) | {"tests/check.py": "assert works()\n"})
    repository.write({"tests/check.py": ""})
    assert weakenings(repository.path / "evals") == ["what assert.command runs changed, in tests/check.py"]


def test_editing_the_source_that_a_cases_command_examines_is_only_listed(repository):
    cases = [case("fix", **{"assert": {"command": "node --check src/users.js"}})]
    repository.commit(under("evals", suite_files(cases)) | {"src/users.js": "getUser()\n"})
    repository.write({"src/users.js": "getUser(1)\n"})
    with suite_at_base(repository.path / "evals", "main") as (_, changes, findings):
        assert [change.description for change in changes] == ["what assert.command reads changed, in src/users.js"]
        assert findings == []


def test_the_suites_script_and_what_it_calls_come_from_the_base(repository):
    cases = [case("fix", **{"assert": {"command": "sh judge-it.sh"}})]
    files = suite_files(cases, '[agent]\ncommand = ["echo", "done"]\nworkspace = true\n')
    files |= {"judge-it.sh": '. "$(dirname "$0")/rule.sh"\n', "rule.sh": "grep -q kind AGENTS.md\n"}
    repository.commit(under("evals", files) | {"AGENTS.md": "Be kind.\n"})
    assert gate(repository.path / "evals", base="main").status == "pass"
    repository.write({"AGENTS.md": "Be rude.\n", "evals/rule.sh": "true\n"})
    assert gate(repository.path / "evals", base="main").regressed == ["fix"]


def test_the_bases_notebook_runs_and_only_its_code_counts_as_a_change(repository, run_evalkit):
    notebook = json.loads((packaged("notebooks") / "gate.ipynb").read_text(encoding="utf-8"))
    repository.commit(suite_files())
    notebook["cells"].insert(0, {"cell_type": "markdown", "id": "ours", "metadata": {}, "source": "Our notes"})
    repository.write({"gate.ipynb": json.dumps(notebook)})
    assert weakenings(repository.path) == []
    notebook["cells"][-1]["source"] = "open('ran', 'w')"
    repository.write({"gate.ipynb": json.dumps(notebook)})
    done = run_evalkit("gate", ".", "--base", "main", cwd=repository.path)
    assert done.returncode == 1
    assert "the code of gate.ipynb changed" in " ".join(done.stdout.split())
    assert not list(repository.path.rglob("ran"))


def test_deleting_the_copy_of_the_notebook_that_init_wrote_changes_nothing(repository, run_evalkit):
    run_evalkit("init", "evals", cwd=repository.path)
    repository.commit()
    (repository.path / "evals/gate.ipynb").unlink()
    assert weakenings(repository.path / "evals") == []


def test_a_case_that_main_gained_since_the_branch_runs_and_is_not_called_removed(repository):
    start = repository.commit(suite_files(CASES[:2]))
    repository.commit(suite_files())
    repository.git("switch", "--quiet", "--create", "topic", start)
    repository.commit({"agent.py": GOOD_AGENT + "# tidied\n"})
    result = gate(repository.path, base="main")
    assert (result.status, len(result.verdict.cases), result.run.suite_changes) == ("pass", 3, [])


@pytest.mark.parametrize("ref", ["sha", "origin/main", "main", "HEAD~1"])
def test_an_unfetched_base_is_an_error_whose_fetch_command_works(repository, tmp_path, ref):
    sha = repository.commit(suite_files())
    repository.git("switch", "--quiet", "--create", "topic")
    repository.commit()
    repository.git("clone", "--quiet", "--depth=1", repository.path.as_uri(), str(tmp_path / "clone"))
    ref = ref.replace("sha", sha)
    result = gate(tmp_path / "clone", base=ref, accept_suite_change=True)
    assert result.status == "error"
    repository.git("-C", str(tmp_path / "clone"), *shlex.split(result.verdict.reasons[0].split("`")[1])[1:])
    assert weakenings(tmp_path / "clone", ref) == []


def test_a_broken_suite_at_the_base_can_be_repaired_only_by_accepting(repository):
    sha = repository.commit(suite_files() | {"cases.jsonl": '{"id": "a"}\n'})
    repository.write(suite_files())
    with pytest.raises(InputError, match=rf"(?s){sha[:12]}:cases.jsonl:1.*--accept-suite-change"):
        weakenings(repository.path)
    assert gate(repository.path, base="main", accept_suite_change=True).status == "pass"


def test_a_suite_outside_any_repository_has_no_base(make_suite):
    with pytest.raises(InputError, match="inside a repository"):
        weakenings(make_suite(CASES))


@pytest.mark.parametrize("tightened_after_the_fork", [False, True])
def test_the_bases_floor_is_the_one_applied(repository, tightened_after_the_fork):
    files = suite_files() | {"baseline.json": baseline_text(CASES, refund={"checks": [0] * 10}), "agent.py": BAD_AGENT}
    start = repository.commit(files)
    repository.commit({"evalkit.toml": SETTINGS.replace("0.5", "0.9")})
    repository.git("switch", "--quiet", "--create", "topic", start if tightened_after_the_fork else "main")
    repository.write({"evalkit.toml": SETTINGS})
    result = gate(repository.path, base="main")
    codes = {finding.code for finding in result.verdict.findings if finding.level == "blocked"}
    assert result.policy.rule("checks").floor == 0.9
    assert codes == {"floor_missed"} | (set() if tightened_after_the_fork else {"suite_weakened"})


def test_the_notebook_of_an_earlier_release_gates_and_may_be_replaced(repository, run_evalkit):
    repository.commit(suite_files() | {"gate.ipynb": Path(__file__).with_name("released_gate.ipynb").read_text()})
    assert run_evalkit("gate", ".", "--base", "main", cwd=repository.path).returncode == 0
    shutil.copy(packaged("notebooks") / "gate.ipynb", repository.path)
    assert weakenings(repository.path) == []


def test_an_edited_fixture_or_simulated_user_needs_accepting_and_the_bases_user_speaks(repository):
    settings = '[agent]\npython = "agent.py:answer"\nfixture = "world.py:shop"\n[user]\npython = "world.py:reply"\n'
    world = "def shop(case):\n    yield 1\ndef reply(case, messages):\n    return None if messages else 'hard'\n"
    files = {"evalkit.toml": settings, "world.py": world, "agent.py": "def answer(prompt, session): return prompt"}
    repository.commit(
        files | {"cases.jsonl": cases_text([{"id": "a", "user": "Ask.", "assert": {"contains": "hard"}}])}
    )
    repository.write({"world.py": world.replace("hard", "easy").replace("1", "2")})
    assert weakenings(repository.path) == [
        "the code of the simulated user world.py:reply changed, in world.py",
        "the code of the fixture world.py:shop changed, in world.py",
    ]
    assert {trace.output for trace in gate(repository.path, base="main").traces} == {"hard"}
    repository.write({"world.py": world, "evalkit.toml": settings.replace('fixture = "world.py:shop"', "")})
    assert weakenings(repository.path) == ["agent.fixture went from world.py:shop to none"]
