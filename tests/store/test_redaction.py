import base64
import html
import json
from urllib.parse import quote, quote_plus

import markupsafe
import pytest

from evalkit.records.case import Case
from evalkit.records.errors import InputError
from evalkit.records.settings import AgentSettings
from evalkit.records.trace import ToolCall, Trace
from evalkit.store.redaction import redact, redacted, redacting
from tests.fakes.secrets import redacting_settings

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


def test_a_credential_written_out_in_a_header_is_redacted_and_other_headers_are_not(tmp_path):
    headers = 'Authorization = "Token Quince4417"\nX-Api-Key = "Medlar9021"\nAccept = "application/json"'
    (tmp_path / "evalkit.toml").write_text(f'[agent]\nhttp = "http://127.0.0.1:1"\n[agent.headers]\n{headers}')
    with redacting(tmp_path):
        assert redact("Quince4417 Medlar9021 application/json") == "[REDACTED] [REDACTED] application/json"
    assert redact("Quince4417") == "Quince4417"


@pytest.mark.parametrize(
    "name",
    [
        "API_KEYS",
        "AUTHORIZATION",
        "HTTP_AUTHORIZATION",
        "ACCESS_TOKENS",
        "APP_SECRETS",
        "MYSQL_PWD",
        "PGPASSWORD",
        "SESSION_COOKIE",
        "DB_CONNECTION_STRING",
        "SQLCONNSTR_shop",
        "stripeKeyLive",
        "AWS_CREDS",
        "SLACK_WEBHOOK_URL",
        "OPENAI_APIKEY",
        "KEY2",
    ],
)
def test_a_variable_with_a_secret_name_is_redacted(name, monkeypatch):
    monkeypatch.setenv(name, "quince-medlar")
    assert redact("got quince-medlar") == "got [REDACTED]"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PWD", "/no/such/folder"),
        ("OLDPWD", "/no/such/folder"),
        ("GIT_AUTHOR_EMAIL", "dev@example.com"),
        ("KEYBOARD_LAYOUT", "international"),
        ("CHAOS_MONKEY", "sometimes"),
        ("TOKENIZERS_PARALLELISM", "disabled"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/run/keys/shop.json"),
        ("DATABASE_URL", "postgres://db.internal/orders2024"),
        ("EMAIL_SIGNATURE", "Kind regards"),
        ("STOP_TOKENS", "<|im_end|>"),
        ("CONDA_BYPASS", "everything"),
    ],
)
def test_ordinary_variables_are_kept(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert redact(value) == value


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("API_KEYS", "Medlar9021, Quince4417"),
        ("API_KEYS", '["Medlar9021","Quince4417"]'),
        ("AUTHORIZATION", "Bearer Quince4417"),
        ("COOKIE", "theme=midnight; sid=Quince4417"),
        ("DATABASE_URL", "postgres://app:Quince4417@db/shop"),
        ("STORAGE", "Account=midnight;AccountKey=Quince4417;Port=1"),
        ("SEARCH_URL", "https://example.com/find?theme=midnight&api_key=Quince4417"),
    ],
)
def test_a_key_inside_a_longer_value_is_redacted_on_its_own(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert redact("Quince4417 at midnight") == "[REDACTED] at midnight"


ODD_SECRET = "qu1nce/+ \"m'é&dl<a\\r>?~"


@pytest.mark.parametrize(
    "encode",
    [
        quote,
        quote_plus,
        json.dumps,
        lambda text: json.dumps(json.dumps(text)),
        repr,
        lambda text: repr(text.encode()),
        html.escape,
        lambda text: str(markupsafe.escape(text)),
        lambda text: text.encode().hex(),
    ],
)
def test_an_encoded_secret_is_redacted_in_a_record(encode, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", ODD_SECRET)
    assert redacted({"said": encode(ODD_SECRET)})["said"].strip("b'\"\\") == "[REDACTED]"


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("user", ["", "a:", "ab:", "abc:"])
def test_a_secret_is_redacted_in_base64_at_any_offset(encode, user, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", ODD_SECRET)
    before, after = redact(encode(f"{user}{ODD_SECRET}".encode()).decode()).split("[REDACTED]")
    assert len(before) <= 2 * len(user)
    assert len(after.rstrip("=")) <= 1


def test_agent_env_names_and_writes_out_secrets_but_not_every_value_is_one(monkeypatch):
    for name, value in {"PROD": "quince-medlar", "OTHER": "Zq8vN3pLw7Rt5Xy2", "MODEL": "small-model-2"}.items():
        monkeypatch.setenv(name, value)
    env = {"SHOP_KEY": "${PROD}", "SERVICE": "${OTHER}", "MODEL": "${MODEL}", "DB_PASSWORD": "written-out"}
    with redacting_settings(agent=AgentSettings(command=["x"], env=env)):
        assert redact("quince-medlar Zq8vN3pLw7Rt5Xy2 written-out small-model-2") == "[REDACTED] " * 3 + "small-model-2"


def test_the_dotenv_files_of_the_suite_and_of_the_working_directory_hold_secrets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "evals").mkdir()
    (tmp_path / ".env").write_text('export SHOP_KEY="quince medlar" # live\nREGION=eu-central-1\n')
    (tmp_path / "evals/.env").write_text("not a line\nDB_PASSWORD=damson-plum\n")
    with redacting_settings(tmp_path / "evals"):
        assert redact("quince medlar damson-plum eu-central-1") == "[REDACTED] [REDACTED] eu-central-1"


def test_a_run_learns_keys_as_it_goes_and_forgets_them_at_its_end(monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "placeholder")
    with redacting_settings() as redactor:
        redactor.learn({"WORKER_TOKEN": "damson-plum", "REGION": "eu-central-1"})
        monkeypatch.setenv("SHOP_KEY", "quince-medlar")
        assert redact("damson-plum quince-medlar eu-central-1") == "[REDACTED] [REDACTED] eu-central-1"
    assert redact("damson-plum") == "damson-plum"


def test_a_case_id_keeps_its_words_only_in_its_own_run(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "lighthouse")
    with redacting_settings(cases=[Case(id="lighthouse-tour", prompt="x")]):
        assert redact("lighthouse-tour") == "lighthouse-tour"
    with redacting_settings():
        assert redact("lighthouse") == "[REDACTED]"


def test_an_error_that_leaves_a_run_has_lost_the_runs_secrets():
    agent = AgentSettings(command=["x"], env={"SHOP_KEY": "quince-medlar"})
    with pytest.raises(InputError) as raised, redacting_settings(agent=agent):
        raise InputError("refused quince-medlar")
    assert str(raised.value) == "refused [REDACTED]"


def test_a_secret_among_a_commands_arguments_is_redacted():
    command = ["bot", "--api-key", "quince-medlar", "--token=damson-plum", "--no-auth", "--verbose", "assistant"]
    with redacting_settings(agent=AgentSettings(command=command)):
        assert redact(" ".join(command)) == "bot --api-key [REDACTED] --token=[REDACTED] --no-auth --verbose assistant"


def test_each_of_many_secrets_is_redacted():
    secrets = {f"KEY{number}": f"{number}-quince-medlar" for number in range(10, 50)}
    with redacting_settings() as redactor:
        redactor.learn(secrets)
        assert {redactor.text(secret) for secret in secrets.values()} == {"[REDACTED]"}
