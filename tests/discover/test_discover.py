import json

import pytest

from evalkit.authoring.workbench import Authoring
from evalkit.discover.discovery import Discovery
from evalkit.discover.finds import NOT_COVERED
from evalkit.discover.groups import gists, leaders
from evalkit.discover.inputs import read_prompts
from evalkit.pipeline.gate import gate
from evalkit.records.errors import EvalkitError, InputError
from tests.fakes.production import trace, traffic

CASES = [
    {"id": "track", "input": "Where is order A-3055?", "expected_trajectory": ["lookup_order"]},
    {"id": "stock", "input": "Is the blue kettle in stock?", "expected_trajectory": ["get_stock"]},
    {"id": "hours", "input": "What are your opening hours?", "expected_trajectory": []},
]
TOML = '[agent]\npython = "agent.py:answer"\n[judge]\npython = "agent.py:score"\n'
AGENT = """
import itertools, pathlib, evalkit
coin = itertools.count()

def called(who):
    with pathlib.Path(__file__).with_name("calls").open("a") as file:
        print(who, file=file)

def answer(prompt):
    called("agent")
    if "crash" in prompt:
        raise ValueError("no such account")
    if "outage" in prompt:
        raise evalkit.Unavailable("wrong key", retry=False)
    tools = ["get_stock"] if "coin" in prompt and next(coin) % 2 else []
    return {"output": "Fine.", "tool_calls": [{"name": name} for name in tools]}

def score(name, case, trace):
    called("judge")
    return 0.1 if "password" in case.prompt.lower() else 0.9
"""


@pytest.fixture
def suite(make_suite):
    return make_suite(CASES, TOML, {"agent.py": AGENT})


def calls(suite):
    return (suite / "calls").read_text().split() if (suite / "calls").exists() else []


def file_of(suite, lines):
    path = suite / "input.jsonl"
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def finds_in(suite, lines, **choices):
    return Discovery(suite, file_of(suite, lines), **choices).run().finds


def test_rare_faults_among_2000_healthy_traces_come_first_and_cost_no_call(suite):
    failed = {"name": "get_stock", "error": "timeout"}
    odd = {
        "It ended in an error: KeyError.": trace("Merge my two accounts", error="KeyError"),
        "It looped: 4 identical calls of lookup_order.": trace("Why was I billed in dollars?", ["lookup_order"] * 4),
        "Its answer is empty.": trace("Do you ship to Iceland?", output=" "),
        "Its last call of get_stock failed: timeout.": trace("Any umbrellas left?", [failed]),
        "It called erase, which the suite never sees.": trace("Delete all my data", ["erase"]),
        "The suite never sees this sequence: get_stock > lookup_order.": trace(
            "Swap it", ["get_stock", "lookup_order"]
        ),
    }
    finds = finds_in(suite, [*traffic(2000), *odd.values()])
    assert [find.reasons for find in finds[:6]] == [[reason] for reason in odd]
    assert {tuple(find.reasons) for find in finds[6:]} == {(NOT_COVERED,)}
    assert calls(suite) == []


def test_near_duplicates_become_one_weighted_find_that_shows_the_worst_trace(suite):
    lines = [trace(f"{'Hi! ' * (n % 2)}Please resend the invoice for order B-{n}.") for n in range(99)]
    (find,) = finds_in(suite, [*lines, trace("please resend the invoise for order 7", error="boom")])
    assert (find.similar, find.weight, find.trace.error) == (100, 3.0, "boom")
    assert "Of 100 such traces: error in 1." in find.reasons


@pytest.mark.parametrize(
    ("first", "second", "merged"),
    [
        ("我的订单12345还没有送到，请帮我查一下", "我的订单98还没有送到 请帮我查一下吧", True),
        ("Где мой заказ номер 15? Он не пришёл", "где мой заказ номер 2077, он не пришёл!", True),
        ("Cancel order A-1", "Refund order A-1", False),
        ("我想取消订单", "请给我开发票", False),
        ("👍", "👎", False),
    ],
)
def test_likeness_works_in_any_script(first, second, merged):
    assert leaders(gists([first, second])) == [0, 0 if merged else 1]


def test_a_template_around_every_prompt_does_not_merge_them():
    template = "You are answering a customer of our online shop, so stay polite, brief and accurate. They write: "
    prompts = [template + each["prompt"].split()[-1] for each in traffic(40, free_text=1)]
    assert len(set(leaders(gists(prompts)))) >= 38


def test_what_the_suite_covers_is_left_out_unless_another_wording_goes_wrong(suite):
    covered = [trace("where is order a-3055", error="boom"), trace("Where is order A-1?", ["lookup_order"])]
    assert finds_in(suite, covered) == []
    (find,) = finds_in(suite, [trace("Where is order A-2?", error="boom")])
    assert find.reasons[-1] == 'The case "track" is worded much like it.'


def test_one_fault_cannot_fill_the_list(suite):
    crashes = [each | {"error": "boom"} for each in traffic(300, free_text=12)]
    found = Discovery(suite, file_of(suite, [*crashes, trace("Delete all my data", ["erase"])])).run()
    assert "Delete all my data" in [find.trace.prompt for find in found.finds[:5]]
    assert len(found.path.read_text().splitlines()) == 200
    assert "Kept the first 200 of" in repr(found)


def test_polling_a_recovered_retry_parallel_calls_and_an_outage_are_no_faults(suite):
    polls = [{"name": "lookup_order", "result": state} for state in ("new", "packed", "sent")]
    retried = [{"name": "get_stock", "error": True}, {"name": "get_stock"}]
    together = [{"name": "get_stock", "arguments": {"item": n}, "step": 0} for n in range(9)]
    lines = [trace("Wait for it", polls), trace("Any umbrellas?", retried), trace("Check these nine", together)]
    finds = finds_in(suite, [*lines, trace("Hello there", error="HTTP 503", unavailable=True)])
    assert [find.reasons for find in finds] == [[NOT_COVERED]] * 3


def test_opposite_answers_to_one_prompt_disagree(suite):
    (find,) = finds_in(suite, [trace("Can I return a sale item?", output=text) for text in ("Yes.", "Yes.", "Never.")])
    assert (find.trace.output, find.reasons) == (
        "Never.",
        ["Draws of one prompt disagree: the answers share few words."],
    )


def test_a_judge_scores_only_a_sample_of_traces_and_the_agent_is_not_called(suite):
    finds = finds_in(suite, traffic(500), judges=["Helpfulness"], sample=12)
    assert calls(suite) == ["judge"] * 12
    assert "password" in finds[0].trace.prompt.lower()
    assert finds[0].reasons == ["Helpfulness scored it 0.10."]


def test_prompts_are_drawn_and_a_crash_or_a_disagreement_is_found(suite):
    crash, coin, fine = finds_in(suite, ["Good evening", "Toss a coin", "Now crash", "now crash!"])
    assert (crash.similar, crash.trace.prompt) == (2, "Now crash")
    assert "no such account" in crash.reasons[0]
    assert coin.reasons[0].startswith("Draws of one prompt disagree")
    assert (fine.reasons, calls(suite)) == ([NOT_COVERED], ["agent"] * 6)


def test_a_small_sample_reaches_a_rare_intent(suite):
    common = [
        f"When will the {a} {b} be available again" for a in ("red", "huge", "woollen") for b in ("rug", "teapot")
    ]
    discovery = Discovery(suite, file_of(suite, [*common * 50, "Close my account for good"]), sample=3)
    assert "Close my account for good" in [case.prompt for case in discovery.cases]


def test_a_dry_run_counts_the_calls_and_makes_none(suite, run_evalkit):
    path = file_of(suite, [each["prompt"] for each in traffic(200)])
    done = run_evalkit("discover", suite, path, "--sample", 5, "--judge", "Helpfulness", "--dry-run")
    assert done.stdout.endswith("Agent calls: 10\nJudge calls: 10\n"), done.stderr
    assert calls(suite) == []
    assert not (suite / ".evalkit").exists()


def test_the_spend_cap_stops_the_draws_and_a_resumed_run_pays_only_for_the_rest(suite):
    path = file_of(suite, ["Now crash", "Good evening", "Sell me socks"])
    (suite / "evalkit.toml").write_text(TOML + "[run]\nmax_calls = 4\nconcurrency = 1")
    capped = Discovery(suite, path).run()
    assert (len(calls(suite)), len(capped.finds)) == (4, 2)
    assert "--resume" in repr(capped)
    assert len(Discovery(suite, path).run(resume=True).finds) == 3
    assert len(calls(suite)) == 6


def test_an_agent_that_is_down_is_an_error_and_not_an_empty_list(suite):
    with pytest.raises(EvalkitError, match="wrong key"):
        finds_in(suite, ["An outage"])


def test_a_missing_agent_or_judge_is_named(make_suite):
    bare = make_suite(CASES)
    with pytest.raises(InputError, match="these prompts need an agent"):
        finds_in(bare, ["Hello"])
    with pytest.raises(InputError, match="--judge Helpfulness: no judge is set"):
        finds_in(bare, [trace("Hello")], judges=["Helpfulness"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\ufeffHello, you\r\n\r\n [urgent] Bye \r\n"),
        ("p.csv", 'Export\nid;Question\n1;"Hello, you"\n2;[urgent] Bye\n'),
        ("p.jsonl", '{"id": 1, "input": "Hello, you"}\n\n{"prompt": "[urgent] Bye"}'),
        ("p.jsonl", '"Hello, you"\n"[urgent] Bye"\n'),
        ("p.json", '[\n  "Hello, you",\n  "[urgent] Bye"\n]'),
        ("p.log", '{"text": "Hello, you"}\n{"text": "[urgent] Bye"}'),
    ],
)
def test_prompts_are_read_however_they_were_saved(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_prompts(tmp_path / name) == ["Hello, you", "[urgent] Bye"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b"\n \n", "no prompts in this file"),
        ("p.txt", "Hello".encode("utf-16-le"), "not UTF-8"),
        ("p.jsonl", b'{"prompt": "a"}\n{"promt": "b"}', r"p\.jsonl:2: no prompt here"),
        ("p.jsonl", b'# exported\n{"prompt": "a"}', r"p\.jsonl:1: not JSON"),
        ("p.csv", b"a,b\n1,2", "no header row"),
    ],
)
def test_a_bad_file_of_prompts_names_its_fault(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / name)


def test_real_traces_of_another_tool_give_finds_with_their_prompts(suite, shared):
    finds = Discovery(suite, shared / "corpus/traces/openai-chat-tau-airline-gpt4o-trials01.json").run().finds
    assert finds[0].trace.prompt
    assert any("which the suite never sees" in reason for reason in finds[0].reasons)


def test_the_command_exits_0_hides_secrets_and_hands_its_finds_to_the_authoring_notebook(suite, run_evalkit):
    secret = "hunter2-" + "x" * 40
    lines = [trace(f"::error::{'pad ' * 20}{secret}", ["erase"], error="e" * 270 + secret)] * 10
    done = run_evalkit("discover", suite, file_of(suite, lines), env={"SHOP_API_KEY": secret})
    assert done.returncode == 0, done.stderr
    assert "author_cases.ipynb" in done.stdout
    assert "::error" not in done.stdout
    assert "hunter2" not in done.stdout + (suite / ".evalkit/discover/finds.jsonl").read_text()
    authoring = Authoring(suite)
    assert authoring.case_from(authoring.finds[0], is_good=False).case.weight == 2.0


def test_a_finds_file_that_evalkit_did_not_write_is_refused_before_any_call(suite, run_evalkit, tmp_path):
    (tmp_path / "finds.jsonl").write_text('{"mine": 1}\n')
    done = run_evalkit("discover", suite, file_of(suite, ["Can I pay by cheque?"]), "--out", tmp_path)
    assert (done.returncode, (tmp_path / "finds.jsonl").read_text(), calls(suite)) == (2, '{"mine": 1}\n', [])


def test_a_gates_saved_run_is_not_replaced(suite, tmp_path):
    gate(suite, out=tmp_path / "gate")
    before = (tmp_path / "gate/run.json").read_bytes()
    with pytest.raises(InputError, match="evalkit gate"):
        Discovery(suite, file_of(suite, ["Can I pay by cheque?"])).run(tmp_path / "gate")
    assert (tmp_path / "gate/run.json").read_bytes() == before
