import json
import shutil
import subprocess
import time

import pytest

from evalkit.agents import calls
from evalkit.integrations.proxy import replay
from evalkit.integrations.proxy.calls import Call
from evalkit.integrations.proxy.recording import cases_in
from evalkit.integrations.proxy.upstreams import PROVIDERS, Upstream
from evalkit.pipeline.baseline import update_baseline
from evalkit.pipeline.gate import gate
from evalkit.running.setup import RunOptions
from evalkit.store.files import packaged
from evalkit.views.report import overview_html
from tests.conftest import missing
from tests.fakes.shop_model import NODE_AGENT, PLAIN_AGENT, SDK_AGENTS

ALL = ["order-0", "order-1", "order-2", "order-3", "stock-4"]
JUDGE = '[judge]\nmodel = "judge"\napi_key_env = "JUDGE_KEY"\n'


@pytest.fixture
def recorded(shop, model):
    def make(*args, draws=4, **options):
        suite = shop(*args, **options)
        update_baseline(RunOptions(suite=suite), draws=draws)
        model.requests.clear()
        return suite

    return make


@pytest.fixture
def judge(model, monkeypatch):
    """The model also plays a judge, and a user who asks once and then stops."""
    monkeypatch.setenv("JUDGE_KEY", "key-of-the-judge")

    def answer(request):
        if request.json["model"] == "judge":
            is_over = "shipped" in str(request.json)
            said = {"reason": "ok", "score": model.score, "message": "" if is_over else "order A0", "done": is_over}
            return 200, {"choices": [{"message": {"content": json.dumps(said)}, "finish_reason": "stop"}]}, {}
        return None

    model.fault, model.score = answer, 1


def edit(suite, old, new, file="bot.py"):
    text = (suite / file).read_text()
    assert old in text
    (suite / file).write_text(text.replace(old, new))


def drop_keys(monkeypatch):
    for name in ("JUDGE_KEY", *(provider.keys[0] for provider in PROVIDERS)):
        monkeypatch.delenv(name, raising=False)


def codes(result):
    return {finding.code for finding in result.verdict.findings}


def diffs(result):
    return "\n".join(finding.diff for finding in result.verdict.findings if finding.diff)


def git(suite, *arguments):
    subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@t.invalid", *arguments], cwd=suite, check=True)


def commit(suite, *start):
    git(suite, *start) if start else None
    (suite / ".gitignore").write_text("__pycache__")
    git(suite, "add", ".")
    git(suite, "commit", "-qm", "change")


def test_a_refactor_costs_no_call_and_needs_no_key(recorded, model, judge, monkeypatch):
    suite = recorded(toml=JUDGE, each={"judges": ["Helpfulness"]})
    edit(suite, "def finish(text): return text", "def finish(words):\n    return str(words)")
    drop_keys(monkeypatch)
    result = gate(suite)
    assert (result.status, result.verdict.untouched, model.requests) == ("pass", ALL, [])
    cost = json.loads((result.out / "verdict.json").read_text())["cost"]
    assert (cost["model_calls"], cost["replayed_calls"], cost["judge_calls"]) == (0, 5 * 4 * 2, 0)
    assert result.run.draws == []
    assert model.key not in repr([line.unpacked() for line in cases_in(suite / "replay.jsonl")])


@pytest.mark.parametrize("streams", ["", "yes"])
@pytest.mark.parametrize("api", SDK_AGENTS)
def test_a_real_sdk_is_replayed_with_no_key(recorded, model, monkeypatch, api, streams):
    monkeypatch.setenv("STREAM", streams)
    suite = recorded(SDK_AGENTS[api], count=1, draws=3, toml="[run]\nconcurrency = 1")
    drop_keys(monkeypatch)
    assert (gate(suite).verdict.untouched, model.requests) == (["order-0"], [])


def test_a_node_agent_is_replayed(recorded, model):
    if not shutil.which("node"):
        missing("no node on PATH")
    suite = recorded(count=1, agent='command = ["node", "bot.mjs", "{prompt}"]', files={"bot.mjs": NODE_AGENT})
    assert (gate(suite).verdict.untouched, model.requests) == (["order-0"], [])


def test_one_tool_is_paid_for_only_by_the_cases_that_use_it(recorded, model):
    suite = recorded(count=20, draws=10)
    edit(suite, '"plenty {id}"', '"plenty {id} left"')
    result = gate(suite)
    assert (result.status, len(result.verdict.untouched)) == ("pass", 16)
    assert all(request.json["messages"][1]["content"].startswith("stock") for request in model.requests)
    assert (
        result.verdict.cost.model_calls
        == len(model.requests)
        <= gate(suite, no_replay=True).verdict.cost.model_calls / 4
    )
    assert diffs(result) == "-plenty A4\n+plenty A4 left"


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("Be brief.", "Be ```` <b>warm</b>.", "the system prompt"),
        ("Count the stock.", "Count it.", 'the description of the tool "stock"'),
        ("gpt-4o-mini", "gpt-4.1-mini", "the model's name"),
        ('"tools": tools', '"tools": tools, "temperature": 0', 'the setting "temperature"'),
        ('"Content-Type"', '"anthropic-beta": "new", "Content-Type"', "a header"),
    ],
)
def test_what_the_model_sees_touches_every_case_and_costs_no_more_than_without_replay(recorded, model, old, new, part):
    suite = recorded(draws=10)
    edit(suite, old, new)
    result = gate(suite)
    assert (result.status, result.verdict.untouched) == ("pass", [])
    [finding] = [finding for finding in result.verdict.findings if finding.code == "case_touched"]
    assert (finding.case_ids, part in finding.message) == (ALL, True)
    assert finding.diff in (result.out / "summary.md").read_text()
    assert "<b>" not in overview_html(result)
    assert len(model.requests) == gate(suite, no_replay=True).verdict.cost.model_calls


def test_another_upstream_is_another_request(recorded, model, monkeypatch):
    suite = recorded()
    monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/other")
    assert gate(suite).verdict.untouched == []


@pytest.mark.parametrize(
    ("old", "new"),
    [('"plenty {id}"', '"none"'), ('return f"plenty {id}"', "raise KeyError(id)"), ("return text", "return text[:4]")],
)
def test_a_bug_in_a_tool_or_after_the_last_reply_is_blocked(recorded, old, new):
    suite = recorded(draws=10)
    edit(suite, old, new)
    result = gate(suite)
    assert (result.status, "stock-4" in result.regressed) == ("blocked", True)


def test_a_touched_case_with_no_key_is_an_error_and_reaches_no_provider(recorded, model, monkeypatch):
    suite = recorded()
    monkeypatch.setattr("evalkit.integrations.proxy.upstreams.PROVIDERS", [PROVIDERS[0]._replace(url=model.url)])
    edit(suite, '"plenty {id}"', '"plenty {id} left"')
    drop_keys(monkeypatch)
    result = gate(suite)
    assert (result.status, model.requests, "OPENAI_API_KEY" in result.verdict.reasons[0]) == ("error", [], True)


def test_the_canary_is_skipped_when_no_judge_is_called(recorded, judge):
    suite = recorded(toml=JUDGE, each={"judges": ["Helpfulness"]})
    edit(suite, '"plenty {id}"', '"plenty {id} left"')
    assert gate(suite).run.canary
    edit(suite, '"plenty {id} left"', '"none"')
    result = gate(suite)
    assert (result.status, result.verdict.cost.judge_calls) == ("blocked", 0)


def test_the_judges_key_is_asked_for_before_a_touched_case_is_paid_for(recorded, model, judge, monkeypatch):
    suite = recorded(toml=JUDGE, each={"judges": ["Helpfulness"]})
    edit(suite, "Be brief.", "Be warm.")
    monkeypatch.delenv("JUDGE_KEY")
    result = gate(suite)
    assert (result.status, model.requests, "JUDGE_KEY" in result.verdict.reasons[0]) == ("error", [], True)


def test_edited_checks_are_run_on_the_replayed_traces(recorded, model):
    suite = recorded()
    edit(suite, "(shipped|plenty) A4", "plenty A4", "cases.jsonl")
    assert (gate(suite).verdict.untouched, model.requests) == (ALL, [])
    edit(suite, "plenty A4", "sold out", "cases.jsonl")
    result = gate(suite)
    assert (result.status, "new_case_failed" in codes(result), model.requests) == ("blocked", True, [])


def test_an_edited_python_check_cannot_hide_behind_an_untouched_case(recorded):
    each = {"assert": {"python": ["check.py:fine"]}}
    suite = recorded(each=each, draws=10, files={"check.py": "def fine(trace): return True"})
    edit(suite, "True", "False", "check.py")
    assert gate(suite).status == "blocked"


def test_a_new_case_and_an_edited_input_are_drawn_live(recorded):
    suite = recorded()
    edit(suite, '"input": "order A0"', '"input": "order A0 please"', "cases.jsonl")
    edit(suite, '"order-1"', '"renamed"', "cases.jsonl")
    result = gate(suite)
    assert (result.verdict.untouched, {draw.case_id for draw in result.run.draws}) == (ALL[2:], {"order-0", "renamed"})
    update_baseline(RunOptions(suite=suite), draws=4, new=True)
    assert len(gate(suite).verdict.untouched) == 5


def test_a_recorded_violation_of_a_hard_rule_still_counts(shop, model):
    suite = shop(each={"critical": True}, count=1)
    wrong = {"choices": [{"message": {"role": "assistant", "content": "No."}}]}
    model.fault = lambda request: (200, wrong, {}) if len(model.requests) == 1 else None
    update_baseline(RunOptions(suite=suite))
    model.requests.clear()
    result = gate(suite)
    assert (result.status, "hard_rule_broken" in codes(result), model.requests) == ("blocked", True, [])


def test_a_recorded_violation_of_a_hard_judge_still_counts(recorded, model, judge):
    model.score = 0
    suite = recorded(count=1, toml=JUDGE + '[rules.Helpfulness]\non_miss = "hard"', each={"judges": ["Helpfulness"]})
    assert gate(suite).status == "blocked"


def test_a_floor_holds_for_untouched_cases(recorded, model, judge):
    model.score = 0.75
    suite = recorded(toml=JUDGE + "[rules.Helpfulness]\nfloor = 0.7\ndelta = 0.01", each={"judges": ["Helpfulness"]})
    assert gate(suite).status == "pass"
    edit(suite, "floor = 0.7", "floor = 0.9", "evalkit.toml")
    result = gate(suite)
    assert ("floor_missed" in codes(result), model.requests) == (True, [])


def test_a_changed_judge_is_no_pass(recorded, judge):
    suite = recorded(toml=JUDGE, each={"judges": ["Helpfulness"]})
    edit(suite, 'model = "judge"', 'model = "judge"\ntemperature = 1', "evalkit.toml")
    assert gate(suite).status == "inconclusive"


def test_slower_code_is_drawn_live_under_a_rule_on_latency(recorded):
    suite = recorded(count=1, toml="[rules.latency]\ndelta = 0.5")
    edit(suite, "return text", "return __import__('time').sleep(0.4) or text")
    assert gate(suite).verdict.untouched == []


def test_a_simulated_user_is_replayed_until_it_changes(recorded, model, judge, monkeypatch):
    code = PLAIN_AGENT + "one_turn = agent\ndef agent(prompt, session): return one_turn(prompt)"
    suite = recorded(code, count=1, toml=JUDGE, each={"input": None, "user": "You ask about order A0."})
    with monkeypatch.context() as keyless:
        drop_keys(keyless)
        result = gate(suite)
    assert (result.verdict.untouched, result.verdict.cost.replayed_calls, model.requests) == (["order-0"], 4 * 4, [])
    edit(suite, "You ask", "You shout", "cases.jsonl")
    assert gate(suite).verdict.untouched == []


def test_another_end_state_touches_a_case(recorded):
    fixture = "class Shop:\n    def state(self): return {'refunds': 0}\ndef shop(case): yield Shop()"
    suite = recorded(count=1, agent='python = "bot.py:agent"\nfixture = "f.py:shop"', files={"f.py": fixture})
    assert gate(suite).verdict.untouched == ["order-0"]
    edit(suite, "0", "1", "f.py")
    result = gate(suite)
    assert (result.verdict.untouched, '+ "refunds": 1' in diffs(result)) == ([], True)


def test_calls_made_together_may_come_in_any_order(recorded, model):
    ending = """
import time
from concurrent.futures import ThreadPoolExecutor
one = agent
def agent(prompt):
    late = lambda pause, text: time.sleep(pause) or one(text)
    return " ".join(ThreadPoolExecutor().map(late, [0, 0.1], [prompt, "stock B"]))
"""
    suite = recorded(PLAIN_AGENT + ending, count=1)
    edit(suite, "[0, 0.1]", "[0.1, 0]")
    assert (gate(suite).verdict.untouched, model.requests) == (["order-0"], [])


def test_a_call_that_is_no_longer_made_touches_a_case(recorded):
    suite = recorded(PLAIN_AGENT.replace("return text", "return ask([{'role': 'user', 'content': 'safe?'}]) and text"))
    edit(suite, "return ask([{'role': 'user', 'content': 'safe?'}]) and text", "return text")
    assert gate(suite).verdict.untouched == []


def test_an_agent_that_goes_round_the_proxy_is_never_untouched(recorded, model):
    code = PLAIN_AGENT.replace('os.environ["OPENAI_BASE_URL"]', repr(model.url)).replace("return text", "return 'ok'")
    suite = recorded(code, each={"expected_trajectory": None, "assert": {"contains": "ok"}})
    assert (gate(suite).verdict.untouched, (suite / "replay.jsonl").exists()) == ([], False)


def test_a_call_round_the_proxy_that_changes_the_answer_touches_the_case(recorded, model):
    direct = f"""
def finish(text):
    body = json.dumps({{"model": MODEL, "messages": [{{"role": "user", "content": text}}]}}).encode()
    return json.load(urlopen("{model.url}/chat/completions", body))["choices"][0]["message"]["content"]
"""
    assert gate(recorded(PLAIN_AGENT + direct)).verdict.untouched == []


def test_an_agent_that_never_gives_up_sends_nothing_to_the_provider_during_replay(recorded, model, monkeypatch):
    monkeypatch.setattr(replay, "GRACE_S", 0.2)
    ending = """
one = agent
def agent(prompt):
    while True:
        try: return one(prompt)
        except OSError: pass
"""
    suite = recorded(PLAIN_AGENT + ending, count=1)
    edit(suite, "Be brief.", "Be warm.")
    result = gate(suite)
    assert (result.status, len(model.requests)) == ("pass", 2 * len(result.run.draws))


def test_a_date_is_shown_and_can_be_ignored_only_by_an_accepted_change(recorded, model):
    suite = recorded(PLAIN_AGENT.replace("Be brief.", "It is 2031-05-01."))
    commit(suite, "init", "-qb", "main")
    edit(suite, "05-01", "05-02")
    assert diffs(gate(suite)).endswith("-It is 2031-05-01.\n+It is 2031-05-02.")
    edit(suite, "[agent.proxy]", "[agent.proxy]\nignore = ['\\d{4}-\\d\\d-\\d\\d']", "evalkit.toml")
    refused = gate(suite, base="main")
    assert ("suite_weakened" in codes(refused), refused.verdict.untouched) == (True, [])
    assert gate(suite, base="main", accept_suite_change=True).verdict.untouched == ALL


def test_under_base_no_recording_of_the_change_counts(recorded, tmp_path):
    suite = recorded(draws=10)
    commit(suite, "init", "-qb", "main")
    edit(suite, "Be brief.", "Be rude.")
    uncommitted = gate(suite, out=tmp_path / "a").out / "replay.jsonl"
    commit(suite, "checkout", "-qb", "change")
    committed = gate(suite, out=tmp_path / "b").out / "replay.jsonl"
    assert gate(suite, replay=committed).verdict.untouched == ALL
    for name in ("replay.jsonl", "planted.jsonl"):
        (suite / name).write_text(committed.read_text().replace('"commit":"', '"commit":"0'))
    commit(suite)
    for file in (None, uncommitted, committed, suite / "planted.jsonl", suite / "replay.jsonl"):
        result = gate(suite, base="main", replay=file, accept_suite_change=file is None)
        assert (result.verdict.untouched, (result.out / "replay.jsonl").exists()) == ([], False)


def test_mains_run_renews_the_recording_for_pull_requests(recorded, model, tmp_path):
    suite = recorded(draws=10)
    edit(suite, '"plenty {id}"', '"plenty {id} left"')
    commit(suite, "init", "-qb", "main")
    file = gate(suite, out=tmp_path / "main").out / "replay.jsonl"
    pairs = zip(file.read_text().splitlines(), (suite / "replay.jsonl").read_text().splitlines(), strict=True)
    assert [new == old for new, old in pairs] == [True] * 4 + [False]
    model.requests.clear()
    assert (gate(suite, base="main", replay=file).verdict.untouched, model.requests) == (ALL, [])


def test_a_recording_from_before_the_baseline_cannot_pass_a_return_to_that_agent(recorded, tmp_path):
    suite = recorded(PLAIN_AGENT.replace('"plenty {id}"', '"none"'))
    old = shutil.copy(suite / "replay.jsonl", tmp_path)
    edit(suite, '"none"', '"plenty {id}"')
    update_baseline(RunOptions(suite=suite))
    edit(suite, '"plenty {id}"', '"none"')
    assert gate(suite, replay=old).status == "blocked"


def test_a_damaged_or_missing_recording_only_costs_calls(recorded, tmp_path):
    suite = recorded()
    lines = (suite / "replay.jsonl").read_text().splitlines()
    lines[0], lines[1] = lines[0][:100], lines[1][:-200] + "AAAA" + lines[1][-196:]
    (suite / "replay.jsonl").write_text("\n".join([*lines, "<<<<<<< HEAD"]))
    result = gate(suite, replay=tmp_path / "absent.jsonl")
    assert (result.status, result.verdict.untouched, "recording_unused" in codes(result)) == ("pass", ALL[2:], True)


def test_a_secret_is_kept_out_of_the_recording(recorded, model, monkeypatch):
    monkeypatch.setenv("STREAM", "yes")
    monkeypatch.setenv("SHOP_TOKEN", secret := "Zx81kQp0Lm3vTt7aBb92")
    code = SDK_AGENTS["chat"].replace('"plenty {id}"', "\"plenty {id} {os.environ['SHOP_TOKEN']}\"")
    suite = recorded(code + "SYSTEM += os.environ['SHOP_TOKEN']", toml="[run]\nconcurrency = 1")
    lines = cases_in(suite / "replay.jsonl")
    assert [line.case_id for line in lines] == ALL[:4]
    assert secret not in repr([line.unpacked() for line in lines])
    assert gate(suite).verdict.untouched == ALL[:4]


def everything_stored(suite):
    unpacked = [line.unpacked() for path in suite.rglob("replay.jsonl") for line in cases_in(path)]
    files = [path for path in suite.rglob("*") if path.is_file() and path.suffix not in (".py", ".pyc")]
    return repr(unpacked) + "".join(path.read_text(errors="replace") for path in files)


@pytest.mark.parametrize(
    ("field", "rotates_freely"),
    [
        ('"mcp_servers": [{"authorization_token": T}]', True),
        ('"extra": [{"authorization": T, "headers": {"X-Api-Key": "Bearer " + T}}], "api_key": T', True),
        ('"server_url": "https://crm.invalid/mcp?code=" + T', True),
        ('"extra": {"headers": {"X-Crm": T}, "virtual_key": T}', False),
    ],
)
def test_a_credential_in_a_request_is_never_stored(recorded, field, rotates_freely):
    old, new = "Zq81LmXw03RtYv55AbCd", "Hn42PkQs97UvWx11EfGh"
    code = PLAIN_AGENT.replace('"tools": tools', f'"tools": tools, {field}') + f"T = '{old}'"
    suite = recorded(code.replace('/completions"', f'/completions?code={old}"'), count=1)
    edit(suite, old, new)
    assert bool(gate(suite).verdict.untouched) == rotates_freely
    edit(suite, "return text", "return text + ' ' + T")
    assert "[REDACTED" in diffs(gate(suite))
    assert [token for token in (old, new) if token in everything_stored(suite)] == []


@pytest.mark.parametrize(
    "events",
    [
        lambda piece: [{"choices": [{"delta": {"reasoning_content": piece}}]}],
        lambda piece: [{"index": 0, "delta": {"thinking": piece}}],
        lambda piece: [{"type": "response.reasoning_summary_text.delta", "delta": piece}],
        lambda piece: [
            {"choices": [{"delta": {"tool_calls": [{"index": index, "function": {"arguments": text}}]}}]}
            for index, text in enumerate([piece, "other"])
        ],
    ],
)
def test_the_pieces_of_any_streamed_field_are_put_together(events):
    reply = "".join(f"data: {json.dumps(event)}\n\n" for piece in ("Zq81", "LmXw", "03Rt") for event in events(piece))
    sent = {"variable": "", "method": "POST", "url": "", "headers": [], "request": {}}
    assert "Zq81LmXw03Rt" in Call(**sent, content_type="text/event-stream", reply=reply.encode()).joined_pieces()


def test_a_session_id_under_a_secrets_name_is_still_ignored(recorded):
    ending = """
one = agent
def agent(prompt, session):
    global ID
    return one(prompt, {"x-routing-key": (ID := session.id)})
"""
    code = PLAIN_AGENT.replace('"tools": tools', '"tools": tools, "mcp": {"headers": {"X-Draw": ID}}') + ending
    assert gate(recorded(code, count=1)).verdict.untouched == ["order-0"]


def test_two_secrets_are_two_requests(recorded, monkeypatch):
    monkeypatch.setenv("STYLE_KEY", "careful-large-1")
    suite = recorded(PLAIN_AGENT + "SYSTEM += os.environ['STYLE_KEY']", count=1)
    assert gate(suite).verdict.untouched == ["order-0"]
    monkeypatch.setenv("STYLE_KEY", "sloppy-mini-1")
    assert (gate(suite).verdict.untouched, "sloppy-mini-1" in everything_stored(suite)) == ([], False)


@pytest.mark.parametrize(
    ("header", "untouched"), [("x-routing-key", []), ("x-portkey-virtual-key", []), ("x-api-key", ["order-0"])]
)
def test_only_a_header_that_authenticates_may_change(recorded, header, untouched):
    suite = recorded(PLAIN_AGENT + f"HEADERS['{header}'] = 'large-route-1'", count=1)
    edit(suite, "large-route", "small-route")
    assert (gate(suite).verdict.untouched, "-route-1" in everything_stored(suite)) == (untouched, False)


@pytest.mark.parametrize("sent", ['""', '"sk-dummy-1234"', 'os.environ["OTHER_KEY"]'])
def test_a_key_that_is_set_must_still_be_sent(recorded, monkeypatch, sent):
    suite = recorded(count=1)
    monkeypatch.setenv("OPENAI_API_KEY", "rotated-key-1234")
    monkeypatch.setenv("OTHER_KEY", "another-key-1234")
    assert gate(suite).verdict.untouched == ["order-0"]
    edit(suite, 'os.environ["OPENAI_API_KEY"]', sent)
    assert gate(suite).verdict.untouched == []


def test_a_timeout_below_the_recorded_time_is_drawn_live(recorded, model):
    model.fault = lambda request: time.sleep(0.4)
    code = PLAIN_AGENT + "HEADERS['x-stainless-read-timeout'] = '30'"
    suite = recorded(code, count=1, agent='python = "bot.py:agent"\ntimeout_s = 60')
    model.fault = lambda request: None
    for timeout, untouched in (("'0.3'", []), ("'20'", ["order-0"])):
        (suite / "bot.py").write_text(code.replace("'30'", timeout))
        assert gate(suite).verdict.untouched == untouched
    edit(suite, "timeout_s = 60", "timeout_s = 0.7", "evalkit.toml")
    assert gate(suite).verdict.untouched == []


@pytest.mark.parametrize(
    ("options", "untouched"),
    [({"toml": "[rules.latency]\nceiling = 9"}, []), ({"each": {"limits": {"latency_s": 9}}}, []), ({}, ["order-0"])],
)
def test_calls_made_serial_are_drawn_live_if_latency_counts(recorded, model, monkeypatch, options, untouched):
    monkeypatch.setattr(replay, "SLOWER_S", 60)
    ending = """
from concurrent.futures import ThreadPoolExecutor
one = agent
def agent(prompt): return " ".join(ThreadPoolExecutor(2).map(one, [prompt, "stock B"]))
"""
    model.fault = lambda request: time.sleep(0.3)
    suite = recorded(PLAIN_AGENT + ending, count=1, **options)
    model.fault = lambda request: None
    assert gate(suite).verdict.untouched == ["order-0"]
    edit(suite, "Executor(2)", "Executor(1)")
    assert gate(suite).verdict.untouched == untouched


def test_the_recording_of_a_blocked_gate_cannot_pass_it(recorded, tmp_path):
    suite = recorded(draws=10)
    edit(suite, '"plenty {id}"', '"none"')
    file = gate(suite, out=tmp_path / "first").out / "replay.jsonl"
    assert [line.failed for line in cases_in(file)] == [False] * 4 + [True]
    for text in (file.read_text(), file.read_text().replace('"failed":true,', "")):
        file.write_text(text)
        result = gate(suite, replay=file)
        assert (result.status, result.verdict.untouched) == ("blocked", ALL[:4])


def test_only_the_bases_history_is_mains_where_a_clone_can_tell(recorded, tmp_path):
    suite = recorded(count=1)
    commit(suite, "init", "-qb", "main")
    edit(suite, "Be brief.", "Be warm.")
    commit(suite, "checkout", "-qb", "change")
    file = gate(suite, out=tmp_path / "first").out / "replay.jsonl"
    git(suite, "commit", "-q", "--amend", "-m", "amended")
    assert gate(suite, base="main", replay=file).verdict.untouched == []
    git(suite, "clone", "-q", "--depth=1", suite.as_uri(), tmp_path / "shallow")
    assert gate(tmp_path / "shallow", base="HEAD", replay=file).verdict.untouched == ["order-0"]


def test_a_resumed_baseline_records_the_draws_that_it_reuses(shop, model, monkeypatch):
    monkeypatch.setattr(calls, "TRIES", 1)
    suite = shop()
    model.fault = lambda request: (503, "busy", {}) if "stock A4" in str(request.json) else None
    with pytest.raises(Exception, match="503"):
        update_baseline(RunOptions(suite=suite), draws=3)
    model.fault = lambda request: None
    update_baseline(RunOptions(suite=suite, resume=True), draws=3)
    assert gate(suite).verdict.untouched == ALL


def test_the_example_passes_on_a_real_models_recording_until_a_tool_changes(tmp_path, monkeypatch):
    suite = shutil.copytree(packaged("data/replay"), tmp_path / "suite", ignore=shutil.ignore_patterns(".*"))
    drop_keys(monkeypatch)
    # With no key, the proxy then calls nobody, whatever may listen on the example's port.
    monkeypatch.setattr(Upstream, "is_providers_own", True)
    result = gate(suite)
    assert (result.status, len(result.verdict.untouched), result.verdict.cost.model_calls) == ("pass", 2, 0)
    edit(suite, "12 kettles", "9 kettles", "agent.py")
    result = gate(suite)
    assert (result.status, result.verdict.untouched) == ("error", ["shipped"])
    assert "+There are 9 kettles in stock." in diffs(result)


def test_the_command_reports_a_run_with_no_live_draw(recorded, model, run_evalkit, tmp_path):
    suite = recorded(count=2)
    assert run_evalkit("gate", suite, "--no-replay", "--no-report").returncode == 0
    file = shutil.move(suite / "replay.jsonl", tmp_path)
    model.requests.clear()
    ran = run_evalkit("gate", suite, "--replay", file)
    assert (ran.returncode, model.requests) == (0, []), ran.stdout + ran.stderr
    assert "16 replayed" in (suite / ".evalkit/gate/report.html").read_text()
    again = gate(suite, saved=suite / ".evalkit/gate")
    assert (again.status, again.verdict.untouched, again.run.draws) == ("pass", ALL[:2], [])
