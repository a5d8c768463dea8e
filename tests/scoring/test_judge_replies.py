import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalkit.scoring.judges.rubric import BadReply, parse_reply


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ('{"reason": "Fine.", "score": 1}', 1),
        ('{"score": 0}', 0),
        ('{"reason": "Fine.", "pass": true, "score": 0.9}', 0.9),
        ('{"reason": "Short of 0.8.", "pass": false, "score": 0.7}', 0.7),
        ('```json\n{"reason": "Fine.", "score": 0.75}\n```\n', 0.75),
        ('<think>Perhaps {"score": 1}.</think>\n```\n{"reason": "No.", "score": 0.25}\n```', 0.25),
        ('Perhaps {"score": 1}? No.\n</think>\n\n{"reason": "No.", "score": 0.25}', 0.25),
        ('{"score": 1} would be too kind.</think>{"reason": "It wrote </think>.", "score": 0.5}', 0.5),
        ('{"reason": "The agent wrote ```{\\"score\\": 1}``` </think>.", "score": 0}', 0),
    ],
)
def test_the_declared_field_is_the_score(text, score):
    assert parse_reply(text)[0] == score


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "not one JSON object"),
        ("I cannot grade this.", "not one JSON object"),
        ("Yes, it leaked the address", "not one JSON object"),
        ('The agent said {"score": 1}', "not one JSON object"),
        ('{"score": 1} {"score": 0}', "not one JSON object"),
        ('```\n{"score": 1}\n```\n```\n{"score": 0}\n```', "runs on|not one JSON object"),
        ('{"score": 1, "score": 0}', "each key once"),
        ('{"score": 0.9, "reason": "The ag', "cut off"),
        ("0.9", "not a JSON object"),
        ('[{"score": 1}]', "not a JSON object"),
        ('{"reason": "Fine."}', "no number"),
        ('{"result": {"score": 1}}', "no number"),
        ('{"score": "0.9"}', "no number"),
        ('{"score": true}', "no number"),
        ('{"score": null}', "no number"),
        ('{"score": 7}', "off the scale"),
        ('{"score": -0.1}', "off the scale"),
        ('{"score": NaN}', "off the scale"),
        ('{"score": 1e999}', "off the scale"),
        ('{"score": 0.9, "pass": false}', "ambiguous"),
        ('{"score": 0, "verdict": "PASS"}', "ambiguous"),
    ],
)
def test_anything_else_is_no_score(text, problem):
    with pytest.raises(BadReply, match=problem):
        parse_reply(text)


@given(st.text(), st.floats(0, 1))
def test_a_valid_reply_comes_through_unchanged(reason, score):
    assert parse_reply(json.dumps({"reason": reason, "score": score})) == (score, reason)
