"""A simulated user. It calls no model: it asks for a refund, and gives the order's number only when asked."""

import re


def reply(case, messages):
    if not messages:
        return "Hello, I want my money back."
    if "order number" in messages[-1]["content"]:
        return f"It is {re.search(r'A-[0-9]{4}', case.user)[0]}."
    return None
