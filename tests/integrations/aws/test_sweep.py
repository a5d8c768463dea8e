"""`evalkit sweep` with real boto3, against our own simulations of AWS and GitHub."""

import json

import pytest
from click.testing import CliRunner

from evalkit.cli import main
from tests.fakes.aws import Runtime, error, fake_aws

TOML = '[agent.agentcore]\nruntime = "shop_pr${EVALKIT_PR}"\nprefix = "shop_pr"\n'
TAG = "evalkit:pull-request"


@pytest.fixture
def aws(monkeypatch):
    with fake_aws(monkeypatch) as fake:
        fake.open_pulls = [12, 40]
        fake.runtimes = [
            *map(Runtime, ["shop_pr1", "shop_pr12", "shop_pr120_agent", "shop_prod", "shop_pr2b", "old_shop_pr3"]),
            Runtime("tagged", tags={TAG: "Acme/shop/7"}),
            Runtime("tagged_open", tags={TAG: "acme/shop/40"}),
            Runtime("shop_pr8", tags={TAG: "acme/other/8"}),
            Runtime("shop_pr9", statuses=["DELETING"]),
        ]
        yield fake


@pytest.fixture
def sweep(make_suite):
    return lambda *args, toml=TOML: CliRunner().invoke(main, ["sweep", str(make_suite([], toml)), *map(str, args)])


def deleted(aws):
    return [request.path.split("/")[2].partition("-")[0] for request in aws.requests["DeleteAgentRuntime"]]


def test_without_the_flag_it_only_lists_and_counts(aws, sweep, tmp_path):
    done = sweep("--json", tmp_path / "sweep.json")
    found = json.loads((tmp_path / "sweep.json").read_text())
    assert (done.exit_code, deleted(aws)) == (0, [])
    assert (found["runtimes"], found["open_pull_requests"]) == (5, 2)
    assert found["leftover"] == ["shop_pr1", "shop_pr120_agent", "tagged"]
    assert "shop_pr1: left over" in done.output


def test_it_deletes_only_our_runtimes_of_closed_pull_requests(aws, sweep):
    assert sweep("--delete").exit_code == 0
    assert deleted(aws) == ["shop_pr1", "shop_pr120_agent", "tagged"]


def test_without_a_prefix_only_the_tag_counts(aws, sweep):
    sweep("--delete", toml='[agent.agentcore]\nruntime = "shop"')
    assert deleted(aws) == ["tagged"]


def test_the_suites_own_fixed_runtime_is_spared(aws, sweep):
    sweep("--delete", toml=TOML.replace("${EVALKIT_PR}", "1"))
    assert deleted(aws) == ["shop_pr120_agent", "tagged"]


@pytest.mark.parametrize("reply", [(500, {}, {}), (403, {}, {}), (200, "<html>", {}), (200, {"message": "x"}, {})])
def test_nothing_is_deleted_or_counted_when_the_pull_requests_cannot_be_read(aws, sweep, tmp_path, reply, monkeypatch):
    monkeypatch.setattr("evalkit.integrations.github.api._PAUSES_S", (0,))
    sweep("--json", tmp_path / "sweep.json")
    aws.faults["ListPulls"] = [reply] * 10
    assert (tmp_path / "sweep.json").exists()
    done = sweep("--delete", "--json", tmp_path / "sweep.json")
    assert (done.exit_code, deleted(aws)) == (2, [])
    assert "nothing was deleted" in done.output
    assert not (tmp_path / "sweep.json").exists()


@pytest.mark.parametrize("text", ["my notes", '{"name": "shop"}', '{"format": 1, "cases": {}}'])
def test_a_file_that_no_sweep_wrote_is_not_replaced(aws, sweep, tmp_path, text):
    (tmp_path / "mine.json").write_text(text)
    assert (sweep("--delete", "--json", tmp_path / "mine.json").exit_code, deleted(aws)) == (2, [])
    assert (tmp_path / "mine.json").read_text() == text


def test_nothing_is_deleted_when_the_tags_of_a_runtime_with_our_prefix_cannot_be_read(aws, sweep):
    aws.faults["ListTagsForResource"] = [error(403, "AccessDeniedException")]
    assert (sweep("--delete").exit_code, deleted(aws)) == (2, [])


def test_one_conflict_does_not_stop_the_rest_but_exits_2(aws, sweep):
    aws.faults["DeleteAgentRuntime"] = [error(409, "ConflictException", "it has endpoints")]
    done = sweep("--delete")
    assert done.exit_code == 2
    assert "shop_pr1: not deleted: DeleteAgentRuntime failed with ConflictException" in done.output
    assert "tagged: deleted" in done.output


def test_a_suite_without_agentcore_says_so_and_calls_nothing(aws, sweep):
    done = sweep("--delete", toml="")
    assert (done.exit_code, dict(aws.requests)) == (0, {})
    assert "nothing to sweep" in done.output
