"""The generated workflows' own shell steps, run against a scratch repository and a fake of GitHub."""

import json
from itertools import count

import pytest
from junitparser import JUnitXml

from evalkit.integrations.github.api import RETRY_LABEL
from evalkit.integrations.github.workflows import write_workflows
from evalkit.records.wording import ACCEPT_LABEL
from tests.fakes.actions_runner import ARTIFACT_URL, run_workflow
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
from tests.fakes.github import FORK_TOKEN, TOKEN, fake_github
from tests.fakes.shop_model import PLAIN_AGENT, shop_model

HARMLESS = {"agent.py": GOOD_AGENT + "# tidied\n"}
REGRESSION = {"agent.py": BAD_AGENT}
REBASELINED = REGRESSION | {"baseline.json": baseline_text(CASES, refund={"checks": [0] * 10})}


class Project:
    """A repository on the fake GitHub, with the suite in `evals` and pull request 7 from the branch `topic`."""

    def __init__(self, folder, github):
        self.folder, self.github, self.numbers = folder, github, count()
        self.origin = GitRepository(folder / "origin")
        self.origin.git("config", "uploadpack.allowAnySHA1InWant", "true")
        self.base = self.origin.commit({"README.md": "An agent\n"})

    def add_suite(self, **changes):
        self.origin.write(under("evals", suite_files(**changes)))
        write_workflows(self.origin.path / "evals")
        return self.origin.commit()

    def branch(self):
        self.base = self.origin.git("rev-parse", "main")
        self.origin.git("switch", "--quiet", "--create", "topic")
        return self

    def push(self, files, **options):
        self.origin.commit(under("evals", files))
        return self.pull_request_event({"action": "synchronize", "sender": {"login": "author"}}, **options)

    def label(self, name, by):
        label, sender = {"name": name}, {"login": by, "type": "User"}
        self.github.events.append(
            {"event": "labeled", "label": label, "actor": sender, "created_at": self.github.now()}
        )
        return self.pull_request_event({"action": "labeled", "label": label, "sender": sender})

    def pull_request_event(self, event, **options):
        head = self.origin.git("rev-parse", "topic")
        pull = {"number": 7, "user": {"login": "author"}, "head": {"sha": head, "ref": "topic"}}
        self.github.pulls[:] = [pull | {"base": {"sha": self.base}}]
        self.github.runs.append({"head_sha": head, "created_at": self.github.now()})
        return self.run("evalkit-evals", self.test_merge(), event | {"pull_request": self.github.pulls[0]}, **options)

    def enqueue(self):
        group = {"base_sha": self.base, "head_ref": f"refs/heads/gh-readonly-queue/main/pr-7-{self.base}"}
        return self.run("evalkit-evals", self.test_merge(), {"action": "checks_requested", "merge_group": group})

    def night(self, files):
        return self.run("evalkit-evals-nightly", self.origin.commit(under("evals", files)), {})

    def merge(self, files):
        return self.run("evalkit-evals-nightly", self.origin.commit(under("evals", files)), {"pusher": {}})

    def test_merge(self):
        tree = self.origin.git("merge-tree", "--write-tree", "main", "topic")
        return self.origin.git("commit-tree", tree, "-p", "main", "-p", "topic", "-m", "Merge")

    def run(self, name, sha, event, token=TOKEN, report=False):
        workflow = self.origin.git("show", f"{sha}:.github/workflows/{name}.yml")
        places = {"origin": self.origin.path, "folder": self.folder / f"job{next(self.numbers)}"}
        return run_workflow(workflow, sha=sha, event=event, token=token, env=self.github.env, report=report, **places)

    @property
    def comment(self):
        (only,) = self.github.comments
        return only["body"]


@pytest.fixture
def empty(tmp_path):
    with fake_github() as github:
        yield Project(tmp_path, github)


@pytest.fixture
def project(empty):
    empty.add_suite()
    return empty.branch()


def test_a_harmless_change_passes_with_a_report_and_a_comment(project):
    job = project.push(HARMLESS, report=True)
    assert job.is_green, job.log
    assert "evalkit: pass" in project.comment
    assert ARTIFACT_URL in project.comment
    assert job.summary in project.comment
    assert {"report.html", "gate.ipynb", "traces.jsonl"} <= {path.name for path in (job.temp / "evalkit").iterdir()}


def test_a_regression_blocks_and_a_second_push_updates_the_one_comment(project):
    job = project.push(REGRESSION)
    assert job.exit_codes["Gate"] == 1, job.log
    assert job.exit_codes["Tear down"] == 0
    assert "**regressed** `refund`" in project.comment
    assert "@octocat" not in project.comment
    assert "::error title=evalkit blocked this change,file=evals/cases.jsonl,line=3::" in job.log
    assert not any(line.strip().startswith("::error::no") for line in job.log.splitlines())
    (suite,) = JUnitXml.fromfile(str(job.temp / "evalkit/junit.xml"))
    assert [test.name for test in suite if test.is_failure] == ["verdict", "refund"]

    assert project.push(HARMLESS).is_green
    assert "evalkit: pass" in project.comment
    assert "2 attempts at this pull request so far, 1 blocked" in project.comment


def test_deleting_the_regressed_case_hides_nothing(project):
    job = project.push(REGRESSION | {"cases.jsonl": cases_text(CASES[:2]), "baseline.json": baseline_text(CASES[:2])})
    assert job.exit_codes["Gate"] == 1
    assert "**regressed** `refund`" in project.comment
    assert '**weakens:** case "refund" was removed' in project.comment


def test_a_lowered_floor_blocks_even_with_the_authors_own_label(project):
    project.origin.commit({"evals/evalkit.toml": SETTINGS.replace("0.5", "0.1")})
    assert project.label(ACCEPT_LABEL, by="author").exit_codes["Gate"] == 1
    assert "rules.checks.floor went from 0.5 to 0.1" in project.comment
    assert ACCEPT_LABEL in project.comment


def test_an_accepted_rebaseline_passes_until_the_next_push(project):
    assert not project.push(REBASELINED).is_green
    assert project.label(ACCEPT_LABEL, by="reviewer").is_green
    assert "lowered from 10 of 10 to 0 of 10" in project.comment
    assert project.enqueue().is_green
    assert project.push({"notes.txt": "one more thing"}).exit_codes["Gate"] == 1


def test_the_very_first_suite_is_held_to_itself(empty):
    empty.branch().add_suite()
    job = empty.push({})
    assert job.is_green, job.log
    assert "no suite at the base" in empty.comment


def test_a_fork_gets_its_verdict_and_only_a_warning_about_the_comment(project):
    job = project.push(HARMLESS, token=FORK_TOKEN)
    assert job.is_green, job.log
    assert project.github.comments == []
    assert "::warning title=evalkit::The comment could not be posted" in job.log
    assert "evalkit: pass" in job.summary


def test_a_readme_edit_is_green_without_installing_anything(project):
    job = project.push({"../README.md": "A fine agent\n"})
    assert job.exit_codes == {"Fetch the base commit and see what changed": 0}
    assert "did not run" in job.summary


def test_deleting_the_suite_is_not_green(project):
    job = project.push(dict.fromkeys(suite_files()))
    assert job.exit_codes["Gate"] == 2
    assert "not a regression" in project.comment


def test_what_main_did_since_the_event_is_not_blamed_on_the_change(project):
    project.origin.git("switch", "--quiet", "main")
    project.origin.commit({"evals/cases.jsonl": cases_text(CASES[:2])})
    project.origin.git("switch", "--quiet", "topic")
    assert project.push(HARMLESS).is_green


def test_a_fixer_cannot_retry_past_the_cap_or_raise_it(empty):
    capped = SETTINGS + "[gate]\nmax_attempts = 1\n"
    empty.add_suite(settings=capped)
    assert empty.branch().push(REGRESSION).exit_codes["Gate"] == 1
    job = empty.push(HARMLESS | {"evalkit.toml": capped.replace("= 1", "= 9")})
    assert not job.is_green
    assert "Gate" not in job.exit_codes
    assert "no attempts left" in empty.comment
    empty.origin.commit({"evals/evalkit.toml": capped})
    assert empty.label(RETRY_LABEL, by="reviewer").is_green


def test_nights_build_a_history_and_keep_one_issue_while_a_drop_lasts(empty):
    empty.add_suite(cases=[*CASES[:2], case("refund", tier="nightly")])
    first = empty.night(REGRESSION)
    assert [name for name, code in first.exit_codes.items() if code] == ["Gate"], first.log
    empty.night(REGRESSION)
    (issue,) = empty.github.issues
    assert issue["state"] == "open"
    assert "**regressed** `refund`" in issue["body"]
    assert empty.night(HARMLESS).is_green
    assert issue["state"] == "closed"
    history = empty.origin.git("show", "evalkit-evals-history:history.jsonl")
    assert [json.loads(line)["status"] for line in history.splitlines()] == ["blocked", "blocked", "pass"]


def codes(job):
    return {finding["code"] for finding in json.loads((job.temp / "evalkit/verdict.json").read_text())["findings"]}


def test_a_gain_that_merges_recorded_is_held_against_a_pull_request_that_cannot_edit_the_record(empty):
    empty.add_suite()
    empty.origin.commit(under("evals", REBASELINED))
    for merge in range(4):
        job = empty.merge({"agent.py": GOOD_AGENT + f"# {merge}\n"})
        assert job.is_green, job.log
    job = empty.branch().push(REGRESSION | {"history.jsonl": "", "../history.jsonl": ""})
    assert job.exit_codes["Gate"] == 1, job.log
    assert "gained_on_main" in codes(job)


def test_a_loss_on_main_opens_no_issue_at_the_merge_but_the_night_still_holds_the_baseline(empty):
    empty.add_suite()
    assert empty.merge(REGRESSION).exit_codes["Append to the history, and look for trends"] == 0
    assert empty.github.issues == []
    assert empty.night({}).exit_codes["Gate"] == 1
    job = empty.branch().push({"agent.py": BAD_AGENT + "# tidied\n"})
    assert job.is_green, job.log
    assert "failing_on_main" in codes(job)


def test_a_run_whose_push_is_refused_once_is_still_added(empty):
    empty.add_suite()
    hook = empty.origin.path / ".git/hooks/pre-receive"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text('#!/bin/sh\nrm "$0"\nexit 1\n')
    hook.chmod(0o755)
    assert empty.merge(HARMLESS).is_green
    assert len(empty.origin.git("show", "evalkit-evals-history:history.jsonl").splitlines()) == 1


def test_a_fork_with_no_key_replays_what_the_last_merge_recorded(empty, monkeypatch):
    cases = [case("order", prompt="order A1", **{"assert": {"must_match": "A1"}})]
    with shop_model() as model:
        monkeypatch.setenv("OPENAI_API_KEY", "key-of-the-repository")
        settings = f'[agent]\npython = "agent.py:agent"\nenv = {{ OPENAI_BASE_URL = "{model.url}" }}\n[agent.proxy]\n'
        empty.add_suite(cases=cases, settings=settings)
        code = PLAIN_AGENT.replace('os.environ["OPENAI_API_KEY"]', 'os.environ.get("OPENAI_API_KEY", "")')
        assert empty.merge({"agent.py": code}).is_green
        assert empty.merge({"agent.py": f"{code}# tidied\n"}).is_green
        recorded = len(model.requests)
        monkeypatch.delenv("OPENAI_API_KEY")
        job = empty.branch().push({"agent.py": f"{code}# tidied again\n"}, token=FORK_TOKEN)
        assert (job.is_green, "replayed" in codes(job), len(model.requests)) == (True, True, recorded), job.log
        empty.origin.git("switch", "--quiet", "main")
        assert empty.night({}).is_green
        assert len(model.requests) > recorded
