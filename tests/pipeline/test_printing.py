import sys

from evalkit.running.printing import guarded_prints


def test_secret_printed_in_pieces_is_still_redacted(capfd, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "hunter2-hunter2")
    with guarded_prints():
        for piece in ("token hunter2-", "hunter2"):
            print(piece, end="", flush=True)
    assert capfd.readouterr() == ("", "token [REDACTED]\n")


def test_bytes_and_stderr_are_guarded_too(capfd):
    with guarded_prints():
        sys.stdout.buffer.write(b"\x1b[2J\xff\n")
        print("::stop-commands::x", file=sys.stderr)
    assert capfd.readouterr().err == "\\x1b[2J\ufffd\n: :stop-commands::x\n"
