import json
import re

import pytest

from evalkit.pipeline.importing import import_cases
from evalkit.records.case import ExpectedCall
from evalkit.records.errors import InputError
from evalkit.records.trace import Trace
from evalkit.scoring.checks import Checker
from evalkit.store.cases import read_cases


@pytest.fixture
def convert(tmp_path):
    def convert_text(name, content, **options):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return import_cases(tmp_path / name, **options)

    return convert_text


def test_real_files_import_with_the_right_counts_and_load_again(shared, tmp_path):
    expected = json.loads((shared / "corpus/expected.json").read_text(encoding="utf-8"))["cases"]
    counts = {}
    for name in expected:
        out = tmp_path / f"{name}.jsonl"
        assert import_cases(shared / "corpus" / name, out=out).cases == read_cases(out)
        counts[name] = len(read_cases(out))
    assert counts == {name: answer["case_count"] for name, answer in expected.items()}


@pytest.mark.parametrize(
    ("assertion", "passing", "failing"),
    [
        ("{type: equals, value: no}", "no", "False"),
        ("{type: equals, value: {total: 12}}", '{"total": 12}', '{"total": "12"}'),
        ("{type: not-equals, value: a.b}", "axb", "a.b"),
        ("{type: contains, value: 0123}", "id 0123", "id 83"),
        ("{type: icontains, value: $5 (net)}", "it is $5 (NET)", "it is 5 net"),
        ("{type: not-icontains, value: sorry}", "fine", "Sorry"),
        ("{type: contains-any, value: [red, '12:30']}", "at 12:30", "at 750"),
        ("{type: icontains-all, value: [red, blue]}", "BLUE, Red", "red"),
        ("{type: not-contains-all, value: [red, blue]}", "red", "blue\nred"),
        ("{type: starts-with, value: Dear}", "Dear Kit", "Hi\nDear Kit"),
        (r"{type: regex, value: '^\d+$'}", "42", "about\n42"),
        (r"{type: regex, value: '^[$^]\d$'}", "$4", "$4\n"),
        (r"{type: regex, value: '^\w+$'}", "cafe", "caf\u00e9"),
        ("{type: is-json}", "[1]", "one"),
        ("{type: is-json}", "[1]", "```json\n[1]\n```"),
        ("{type: is-json, value: 'required: [a]'}", '{"a": 1}', "{}"),
        ("{type: is-json, value: {type: number, minimum: 3}}", "3", "2"),
        ("{type: assert-set, assert: [{type: contains, value: '{{ q }}'}]}", "you said Hi", "{{ q }}"),
    ],
)
def test_imported_assertion_passes_and_fails_what_the_original_would(convert, tmp_path, assertion, passing, failing):
    [case], notes, *_ = convert("config.yaml", f"tests:\n- vars: {{q: Hi}}\n  assert: [{assertion}]")
    check = Checker(case)
    outcomes = [{score.value for score in check(Trace(case_id=case.id, output=text))} for text in (passing, failing)]
    assert (outcomes[0], min(outcomes[1]), notes) == ({1}, 0, [])


def test_yaml_scalars_stay_as_written(convert):
    texts = ["no", "Yes", "0123", "12:30", "1.10", "null", "2027-01-02"]
    imported = convert("tests.yaml", "".join(f"- vars:\n    q: {text}\n" for text in texts))
    assert [case.prompt for case in imported.cases] == texts


def test_config_fills_its_prompt_and_applies_defaults_to_tests_in_other_files(convert, tmp_path):
    (tmp_path / "prompt.txt").write_text("In {{ Language }}: {{text}}\n---\nAnother: {{text}}\n")
    (tmp_path / "more.csv").write_text("Language;text;__expected\nDanish;Hi;contains: Hej\n")
    config = """
        prompts: [file://prompt.txt]
        shared: &limits {assert: [{type: latency, threshold: 1500}]}
        defaultTest: {<<: *limits}
        tests:
          - vars: {Language: [French, German], text: Hi}
          - file://more.csv
    """
    imported = convert("config.yaml", config)
    assert [case.prompt for case in imported.cases] == ["In French: Hi", "In German: Hi", "In Danish: Hi"]
    assert {case.limits.latency_s for case in imported.cases} == {1.5}
    assert imported.cases[2].asserts.contains == ["Hej"]
    assert 'left out the prompt "Another: {{text}}"' in str(imported)


def test_code_is_listed_and_never_run(convert, tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "make.py").write_text(f"open({str(marker)!r}, 'w')")
    config = f"""
        prompts: ["{{{{ cycler.__init__.__globals__.open('{marker}', 'w') }}}}"]
        tests:
          - file://make.py
          - vars: {{q: !!python/object/apply:os.mkdir ['{marker}']}}
            assert: [{{type: python, value: file://make.py}}, {{type: contains, value: a, transform: output.trim()}}]
    """
    imported = convert("config.yaml", config)
    assert not marker.exists()
    assert imported.cases[0].asserts is None
    for lost in ("the prompt", 'the tests in "file://make.py"', 'the assertion "python"', 'the assertion "contains"'):
        assert f"left out {lost}" in str(imported)


def test_files_outside_the_configs_folder_are_not_read(convert, tmp_path):
    (tmp_path / "private.txt").write_text("private words")
    (tmp_path / "evals").mkdir()
    imported = convert("evals/config.yaml", "tests: [{vars: {query: Hi, notes: 'file://../private.txt'}}]")
    assert imported.cases[0].prompt == "Hi"
    assert "not a text file in the config's folder" in str(imported)


def test_a_variable_that_holds_the_answer_stays_out_of_the_prompt(convert):
    [case] = convert("tests.csv", "country,capital,__expected\nNorway,Oslo,contains: {{capital}}\n").cases
    assert (case.prompt, case.asserts.contains) == ("Norway", ["Oslo"])


def test_csv_cells_are_typed_assertions_or_else_the_answer(convert):
    text = "Our tests\n\nQuestion,__expected1,__expected2\nOne,note: NA,grade: Is polite\nTwo,cost,fn:output.length\n"
    first, second = convert("tests.csv", text, prompt="Say {{question}}").cases
    assert (first.prompt, first.asserts.equals, first.rubric, second.asserts.equals) == (
        "Say One",
        "note: NA",
        "Is polite",
        "cost",
    )


def test_deepeval_tools_match_in_any_order_with_their_parameters(convert):
    tools = [{"name": "stock", "inputParameters": {"id": 1}}, {"name": "price"}]
    [case] = convert("goldens.json", [{"input": "Hi", "expectedTools": tools, "expectedOutput": "4"}]).cases
    assert case.expected_trajectory == [ExpectedCall(name="stock", arguments={"id": 1}), "price"]
    assert (case.trajectory_match, case.reference, case.judges) == ("any_order", "4", [])


def test_case_with_nothing_to_check_gets_a_judge_and_says_so(convert):
    imported = convert("prompts.json", [{"prompt": "Hi"}, {"prompt": "Hi", "expected_output": "Hello"}, {"id": "x"}])
    assert [(case.id, case.judges) for case in imported.cases] == [("hi", ["Helpfulness"]), ("hi-2", ["Correctness"])]
    for said in ("nothing was left to check", "needs a [judge] table", "left out a whole case"):
        assert said in str(imported)


def test_later_turns_are_kept_and_the_tools_are_expected_of_the_whole(convert):
    turns = [{"input": "Add 1 and 2", "expected_response": "3"}, {"input": "And the weather?"}]
    imported = convert(
        "set.json", {"scenarios": [{"scenario_id": "s", "turns": turns, "expected_trajectory": ["add", "sky"]}]}
    )
    [case] = imported.cases
    assert (case.id, case.turns) == ("s", ["Add 1 and 2", "And the weather?"])
    assert (case.reference, case.expected_trajectory) == ("Turn 1: 3", ["add", "sky"])


def test_each_adk_turn_keeps_its_own_tools(convert):
    turns = [{"query": name, "expected_tool_use": [{"tool_name": name}]} for name in ("look", "pay")]
    [case] = convert("a.test.json", turns).cases
    assert [(turn.input, turn.expected_trajectory[0].name) for turn in case.turns] == [("look", "look"), ("pay", "pay")]
    assert (case.expected_trajectory, case.judges) == (None, [])


def test_scenarios_become_simulated_users(convert):
    [case] = convert("a.json", [{"scenario": "Wants a refund.", "expected_outcome": "It is refunded."}]).cases
    assert (case.user, case.inputs, case.rubric) == ("Wants a refund.", [], "It is refunded.")
    scenario = {"startingPrompt": "Hi", "conversationPlan": "Ask for a refund."}
    [case] = convert("b.json", {"evalCases": [{"evalId": "a", "conversationScenario": scenario}]}).cases
    assert (case.user, case.inputs) == ("Ask for a refund.", ["Hi"])


def test_real_tasks_become_simulated_users_who_are_not_told_the_answer(shared, tmp_path):
    import_cases(shared / "corpus/tasks/tau2-airline.json", out=tmp_path / "cases.jsonl")
    cases = read_cases(tmp_path / "cases.jsonl")
    assert len(cases) == 50 and all(case.user and case.rubric and not case.inputs for case in cases)
    assert sum(len(case.expected_trajectory or ()) for case in cases) == 49
    assert "XEHM4B" in cases[7].user and "1628" not in cases[7].user
    assert re.search(cases[7].asserts.must_match[0], "That makes $1,628.")


def test_a_variable_that_the_prompt_does_not_use_is_kept_as_context(convert):
    test = {
        "vars": {"q": "Hi", "locale": "de", "wanted": "Hallo"},
        "assert": [{"type": "equals", "value": "{{wanted}}"}],
    }
    assert promptfoo(convert, test, prompts=["Say {{q}}"]).cases[0].context == {"locale": "de"}


def test_adk_matches_exactly_unless_its_test_config_says_otherwise(convert, tmp_path):
    events = [{"content": {"parts": [{"functionCall": {"name": "stock", "args": {"id": 1}}}]}}]
    turn = {"userContent": {"parts": [{"text": "Hi"}]}, "intermediateData": {"invocationEvents": events}}
    evalset = {"evalCases": [{"evalId": "a", "conversation": [turn]}]}
    [case] = convert("a.evalset.json", evalset).cases
    assert (case.trajectory_match, case.expected_trajectory) == (
        "exact",
        [ExpectedCall(name="stock", arguments={"id": 1}, match="equals")],
    )
    criterion = {"match_type": "ANY_ORDER", "ignore_args": True}
    (tmp_path / "test_config.json").write_text(json.dumps({"criteria": {"tool_trajectory_avg_score": criterion}}))
    [case] = convert("a.evalset.json", evalset).cases
    assert (case.trajectory_match, case.expected_trajectory) == ("any_order", ["stock"])


@pytest.mark.parametrize("layout", ["{}", "{}\n\n", "[{}]"])
def test_existing_cases_are_kept_and_importing_twice_adds_nothing(convert, tmp_path, layout):
    out = tmp_path / "cases.jsonl"
    out.write_text(layout.format('{"id": "mine", "prompt": "Hi", "expected_trajectory": []}'))
    added = [convert("new.json", [{"id": "007", "input": "Hi"}], out=out).added for _ in range(2)]
    assert (added, [case.id for case in read_cases(out)]) == ([1, 0], ["mine", "007"])


@pytest.mark.parametrize(
    ("existing", "problem"),
    [('{"id": "a", "input": "Edited", "judges": "Helpfulness"}\n', 'a different case "a"'), ("my notes\n", "not JSON")],
)
def test_a_file_that_would_lose_something_is_left_as_it_was(convert, tmp_path, existing, problem):
    out = tmp_path / "cases.jsonl"
    out.write_text(existing)
    with pytest.raises(InputError, match=problem):
        convert("new.json", [{"id": "b", "input": "Hi"}, {"id": "a", "input": "Hi"}], out=out)
    assert out.read_text() == existing


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("colour: red", "not a known format of cases; evalkit imports promptfoo"),
        ("tests: []", "no cases to import"),
        ("tests:\n- vars: {q: a}\n  vars: {q: b}", r'config.yaml:3: .*"vars" is written twice'),
        ("tests: [", "config.yaml:1: not valid YAML"),
        ("a: &a [*a]", "nested deeper than the limit"),
        (ALIAS_BOMB, "over 1,000,000 values"),
    ],
    ids=["unknown", "empty", "repeated key", "damaged", "cycle", "alias bomb"],
)
def test_bad_files_are_refused_with_the_cause(convert, text, problem):
    with pytest.raises(InputError, match=problem):
        convert("config.yaml", text)


def test_command_writes_the_cases_and_lists_what_was_left_out(run_evalkit, tmp_path):
    (tmp_path / "goldens.csv").write_text("input,expected_tools,context\nHi,stock,Shop\nBye,[],Shop\n")
    done = run_evalkit("import", "goldens.csv", cwd=tmp_path)
    assert done.returncode == 0
    assert done.stdout.splitlines()[::3] == ["Imported 2 cases into cases.jsonl.", '  every case: left out "context"']
    assert [case.expected_trajectory for case in read_cases(tmp_path / "cases.jsonl")] == [["stock"], []]
    assert run_evalkit("import", "cases.jsonl", cwd=tmp_path).returncode == 2


def promptfoo(convert, test, **config):
    """Import the test beside another, so that there is a result even when it is left out."""
    other = {"description": "other", "vars": {"q": "Bye"}, "options": {"disableDefaultAsserts": True}}
    return convert("config.json", {"tests": [{"description": "mine", "vars": {"q": "Hi"}} | test, other], **config})


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ('"1,000",one thousand', ["1,000", "one thousand"]),
        (r' a ,, " b" , "say ""c""", "\"d\" \\ \n",', ["a", " b", 'say "c"', r'"d" \ \n']),
        ('5" nail, x', ['5" nail', "x"]),
        ('"open, x', None),
    ],
)
def test_a_quoted_item_of_a_list_keeps_its_commas(convert, text, items):
    asserts = promptfoo(convert, {"assert": [{"type": "contains-all", "value": text}]}).cases[0].asserts
    assert (asserts and asserts.contains) == items


A, B = ({"type": "contains", "value": each} for each in "ab")


@pytest.mark.parametrize(
    "test",
    [
        {"threshold": 0.5, "assert": [A, B]},
        {"threshold": 0.7, "assert": [A | {"weight": 3}, B]},
        {"threshold": 0, "assert": [A]},
        {"options": {"transform": "output.trim()"}, "assert": [A]},
        {"options": {"postprocess": "output.trim()"}, "assert": [A]},
        {"options": {"transformVars": "vars"}},
        {"assertScoringFunction": "file://score.js"},
        {"providerOutput": "a"},
        {"provider": "echo"},
        {"vars": {"q": "file://make.py"}},
        {"vars": {"q": "{{ name | upper }}"}},
        {"vars": "file://absent.yaml"},
    ],
)
def test_a_test_that_would_mean_something_else_is_left_out_by_name(convert, test):
    imported = promptfoo(convert, test)
    assert [case.id for case in imported.cases] == ["other"]
    assert 'left out a whole case, "mine"' in str(imported)


@pytest.mark.parametrize(
    ("test", "contains"),
    [
        ({"threshold": 0.6, "assert": [A, B]}, ["a", "b"]),
        ({"assert": [A | {"weight": 0}, B]}, ["b"]),
        ({"assert": [{"type": "assert-set", "threshold": 1, "assert": [A, B]}]}, ["a", "b"]),
        ({"assert": [{"type": "assert-set", "threshold": 0.5, "assert": [A, B]}, B]}, ["b"]),
        ({"assert": [{"type": "assert-set", "weight": 0, "assert": [A]}, B]}, ["b"]),
    ],
)
def test_only_assertions_that_must_hold_become_checks(convert, test, contains):
    assert promptfoo(convert, test).cases[0].asserts.contains == contains


@pytest.mark.parametrize(
    ("test", "prompts"),
    [
        ("{vars: {q: [a, b]}}", ["Say a", "Say b"]),
        ("{vars: {q: [a, b]}, options: {disableVarExpansion: true}}", ["Say a,b"]),
        ("{vars: {q: [1, 2]}}", ["Say 1,2"]),
        ("{vars: {q: 'hi {{who}}', who: '{{name}}', name: Kit}}", ["Say hi Kit"]),
        ("{vars: {q: 'file://q*.txt'}}", ["Say one", "Say two"]),
        ("{vars: file://vars.yaml}", ["Say three"]),
    ],
)
def test_variables_expand_as_in_promptfoo(convert, tmp_path, test, prompts):
    for name, text in {"q1.txt": "one\n", "q2.txt": "two", "vars.yaml": "q: three"}.items():
        (tmp_path / name).write_text(text)
    imported = convert("config.yaml", f"prompts: ['Say {{{{q}}}}']\ntests: [{test}]")
    assert [case.prompt for case in imported.cases] == prompts


def test_defaults_values_and_scenarios_are_read_from_their_files(convert, tmp_path):
    (tmp_path / "default.yaml").write_text("assert: [{type: is-json, value: file://schema.json}]")
    (tmp_path / "schema.json").write_text('{"required": ["a"]}')
    config = """
        prompts: ['{{q}} in {{language}}']
        defaultTest: file://default.yaml
        scenarios:
          - config: [{vars: {language: Danish, word: Hej}}, {vars: {language: Dutch, word: Hoi}}]
            tests: [{vars: {q: Hi}, assert: [{type: contains, value: '{{word}}'}]}]
    """
    cases = convert("config.yaml", config).cases
    assert [(case.prompt, case.asserts.contains) for case in cases] == [
        ("Hi in Danish", ["Hej"]),
        ("Hi in Dutch", ["Hoi"]),
    ]
    assert cases[1].asserts.json_schema == {"required": ["a"]}


def test_the_special_columns_of_a_promptfoo_csv(convert):
    text = """q,__prefix,__threshold,__expected1,__expected2,__config:__expected2:threshold
One,Say: ,,trajectory:tool-used: stock,latency(1),2000
Two,,0.5,contains: a,contains: b,
Three,un,,iequals: x,,
"""
    one, three = convert("tests.csv", text).cases
    assert (one.prompt, one.asserts.must_call, one.limits.latency_s) == ("Say: One", ["stock"], 2)
    assert (three.prompt, three.asserts.equals) == ("unThree", "iequals: x")


@pytest.mark.parametrize(
    ("criteria", "tools", "trajectory", "judges"),
    [
        ({"tool_trajectory_avg_score": 1}, [], [], []),
        ({"tool_trajectory_avg_score": {"matchType": "in-order"}}, [], None, ["Correctness"]),
        (
            {"tool_trajectory_avg_score": {"ignoreArgs": True}, "final_response_match_v2": 0.8},
            "a",
            ["a"],
            ["Correctness"],
        ),
        ({"tool_trajectory_avg_score": 0}, "a", None, ["Correctness"]),
        ({"response_match_score": 0.8}, "a", None, ["Correctness"]),
    ],
)
def test_adk_checks_only_what_its_criteria_do(convert, tmp_path, criteria, tools, trajectory, judges):
    (tmp_path / "test_config.json").write_text(json.dumps({"criteria": criteria}))
    turn = {"query": "Hi", "reference": "Hello", "expected_tool_use": [{"tool_name": name} for name in tools]}
    [case] = convert("a.test.json", [turn]).cases
    assert (case.expected_trajectory, case.judges) == (trajectory, judges)


def test_adk_keeps_a_cases_rubrics_and_its_state(convert):
    case = {"conversation": [{"userContent": {"parts": [{"text": "Hi"}]}}]}
    rubrics = [{"rubricContent": {"textProperty": "Is polite"}}]
    cases = [case | {"evalId": "a", "rubrics": rubrics}, case | {"evalId": "b", "sessionInput": {"state": {"n": 1}}}]
    imported = convert("a.evalset.json", {"evalCases": cases})
    assert [(each.rubric, each.context) for each in imported.cases] == [("Is polite", {}), (None, {"n": 1})]


def test_cells_of_a_golden_keep_their_meaning(convert):
    text = """input,expected_tools,tools_called,forbidden_tools,critical,expectations
Hi,a;b,,"rm, drop",TRUE,"{""mustNot"": [""swear""]}"
"""
    [case] = convert("goldens.csv", text).cases
    assert (case.trajectory_match, case.forbidden_tools, case.critical) == ("any_order", ["rm", "drop"], True)
    assert case.rubric == "The answer must not: swear"
