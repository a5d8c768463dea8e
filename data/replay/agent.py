"""A small agent that looks up an order or the stock, through any server that speaks OpenAI's chat completions."""

import json
import os
from urllib.request import Request, urlopen

MODEL = "SmolLM2-1.7B-Instruct"
CLOSING = "Using that fact, answer my question in one short English sentence."


def order_status(order_id):
    """Look up an order."""
    return {"A17": "Order A17 was shipped on Monday.", "B52": "Order B52 was cancelled."}.get(
        order_id, "No such order."
    )


def stock_count(product):
    """Count a product in stock."""
    return "There are 12 kettles in stock." if "kettle" in product.lower() else "There are none in stock."


TOOLS = {"order_status": (order_status, "order_id"), "stock_count": (stock_count, "product")}


def described(name):
    function, argument = TOOLS[name]
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": function.__doc__, "parameters": parameters}}


def ask(messages, **options):
    body = json.dumps({"model": MODEL, "messages": messages, "temperature": 0.5, "max_tokens": 40, **options})
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ.get('OPENAI_API_KEY')}"}
    with urlopen(Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body.encode(), headers)) as reply:
        return json.load(reply)["choices"][0]["message"]


def answer(prompt):
    """So small a model is made to choose a tool, and is then offered none, or it would go on calling them."""
    messages = [{"role": "user", "content": prompt}]
    messages.append(ask(messages, tools=[described(name) for name in TOOLS], tool_choice="required"))
    for call in messages[-1].get("tool_calls") or []:
        result = TOOLS[call["function"]["name"]][0](**json.loads(call["function"]["arguments"]))
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return ask([*messages, {"role": "user", "content": CLOSING}])["content"]
