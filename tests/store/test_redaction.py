import json

import pytest

from evalkit.records.trace import ToolCall, Trace
from evalkit.store.redaction import redact, redacted
from evalkit.store.settings import parse_settings

KEYS = [
    "sk-" + "a1B2" * 12,
    "sk-ant-api03-" + "x" * 40,
    "AKIA" + "A1" * 8,
    "ghp_" + "a1" * 18,
    "xoxb-1234567890-abcdefghij",
    "AIza" + "b" * 35,
    "eyJhbGciOiJIUzI1.eyJzdWIiOiIxMjM0.c2lnbmF0dXJl",
    "-----BEGIN RSA PRIVATE KEY-----\nMIIB\n-----END RSA PRIVATE KEY-----",
]


@pytest.mark.parametrize("key", KEYS)
def test_a_well_known_key_is_redacted_even_inside_json_text(key):
    assert redact(f"use {key} now") == "use [REDACTED] now"
    assert redact(json.dumps(f"a\n{key}")) == '"a\\n[REDACTED]"'


@pytest.mark.parametrize(
    "text",
    [
        "https://example.com/task-1234567890abcdefghijklmnop?risk-assessment-2027-of-the-year",
        "pip install sk-learn-contrib-and-other-things",
        "http://127.0.0.1:8000/users/@me",
        "the Bearer of bad news",
        "ASIA PACIFIC REGIONAL OFFICE",
    ],
)
def test_ordinary_text_is_left_whole(text):
    assert redact(text) == text


def test_a_password_in_a_url_is_redacted():
    assert redact("postgres://app:hunter2@db/shop") == "postgres://app:[REDACTED]@db/shop"


def test_a_secret_variable_is_redacted_wherever_it_stands(monkeypatch):
    secret = 'pa"ss\\wörd-123'
    monkeypatch.setenv("SHOP_DB_PASSWORD", secret)
    call = ToolCall(name="login", arguments={secret: [secret]}, result=json.dumps({"a": secret}, ensure_ascii=False))
    clean = redacted(Trace(case_id="a", error=f"refused {secret}", tool_calls=[call]))
    assert clean.error == "refused [REDACTED]"
    assert clean.tool_calls[0].arguments == {"[REDACTED]": ["[REDACTED]"]}
    assert clean.tool_calls[0].result == '{"a": "[REDACTED]"}'


def test_settings_that_only_sound_secret_are_kept(monkeypatch):
    monkeypatch.setenv("MAX_TOKENS", "100000000")
    monkeypatch.setenv("API_KEY_FILE", "/run/keys/shop")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    assert redact("none of 100000000 in /run/keys/shop") == "none of 100000000 in /run/keys/shop"


def test_text_and_objects_that_json_cannot_hold_do_not_stop_a_trace_being_stored():
    call = ToolCall(name="a", result={"found": range(3)})
    clean = redacted(Trace(case_id="a", output="cut \ud83d", tool_calls=[call]))
    assert (clean.output, clean.tool_calls[0].result) == ("cut ?", {"found": "range(0, 3)"})


def test_a_credential_written_out_in_a_header_is_redacted_and_other_headers_are_not():
    headers = 'Authorization = "Token Quince4417"\nX-Api-Key = "Medlar9021"\nAccept = "application/json"'
    parse_settings(f'[agent]\nhttp = "http://127.0.0.1:1"\n[agent.headers]\n{headers}', "evalkit.toml")
    assert redact("Quince4417 Medlar9021 application/json") == "[REDACTED] [REDACTED] application/json"
