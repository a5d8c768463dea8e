"""A suite whose prompt has one protected rule and one unprotected, with a simulated model that drafts cases."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from evalkit.pipeline.mutate import mutate
from evalkit.running.setup import RunOptions
from tests.fakes.chat_model import chat_model
from tests.fakes.widgets import AWKWARD

PEARS = f"- Sell pears. {AWKWARD}"
GOOD_DRAFT = {"input": f"Any pears? {AWKWARD}", "contains": ["pears"]}
DRAFTS = [{"input": "Hello", "contains": ["We sell"]}, GOOD_DRAFT, {"input": "Any plums?", "contains": ["plums"]}]
AGENT = """\
from pathlib import Path

def answer(prompt):
    with open({draws!r}, "a") as file:
        file.write("x")
    rules = Path(__file__).with_name("prompt.md").read_text()
    return "We sell " + " ".join(fruit for fruit in ("apples", "pears") if fruit in rules)
"""


@dataclass
class Shop:
    folder: Path
    reply: object = field(default_factory=lambda: {"cases": DRAFTS})
    requests: list = field(default_factory=list)

    def draws(self):
        return len(self.folder.with_suffix(".draws").read_text())

    def mutate(self):
        return mutate(RunOptions(suite=self.folder), self.folder / "prompt.md")

    def answer(self, messages):
        self.requests.append(messages)
        return self.reply if isinstance(self.reply, str) else json.dumps(self.reply)


@contextmanager
def fruit_shop(folder):
    shop = Shop(folder)
    folder.mkdir(exist_ok=True)
    (draws := folder.with_suffix(".draws")).touch()
    with chat_model(shop.answer) as url:
        files = {
            "evalkit.toml": f'[agent]\npython = "agent.py:answer"\n[judge]\nmodel = "drafter"\nbase_url = "{url}"\n',
            "cases.jsonl": json.dumps({"id": "apples", "input": "Any apples?", "assert": {"contains": "apples"}}),
            "prompt.md": f"# The shop\n\n- Sell apples.\n{PEARS}\n",
            "agent.py": AGENT.format(draws=str(draws)),
        }
        for name, text in files.items():
            (folder / name).write_text(text)
        yield shop
