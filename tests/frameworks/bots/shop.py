"""What the support bot is made of in every framework. Each bot's module has the same names:

`agent` is the plain bot, `structured` answers with a `Decision`, and `careful` wants each refund approved. `team` has
the plain bot as its tool `billing`, `triage` hands off to it, and `strict` lets a tool's exception end the run.
`result(prompt, agent)` gives the framework's own result.
"""

import os

from pydantic import BaseModel

URL = os.environ["MODEL_URL"]
PROMPT = "You are a shop's support bot. Ask for the order number first."


class Decision(BaseModel):
    status: str
    error: str


def pay_back(order, dependencies):
    if order == "broken":
        raise ConnectionError("the payment service is down")
    if dependencies and "refunds" in dependencies:
        dependencies["refunds"].append(order)
    return f"refunded {order}"
