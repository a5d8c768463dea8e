"""A simulated support agent. It calls no model: it follows the lines of prompt.md, and slips now and then.

Its slips are seeded, so the same run gives the same draws. Its tokens, cost and latency are made up.
Replace it with your own agent: any function from a prompt to an answer will do, and `session` is for conversations.
"""

import os
import random
import re
from pathlib import Path

INSTRUCTIONS = Path(__file__).with_name("prompt.md").read_text(encoding="utf-8").lower()
SEED = os.environ.get("SIMULATION_SEED", "0")
# Each made-up model's price, as a share of the largest one's, and how often it ignores any instruction.
MODELS = {"large": (1, 0), "small": (0.22, 0), "tiny": (0.05, 0.15)}
PRICE, CARELESSNESS = MODELS[os.environ.get("SIMULATED_MODEL", "large")]
REFUND_DAYS = 30
ORDERS = {
    "A-1204": {"status": "delivered", "days_ago": 6, "total": 42.0},
    "A-2310": {"status": "delivered", "days_ago": 47, "total": 89.5},
    "A-3055": {"status": "in transit", "days_ago": 2, "total": 18.0},
    "A-4472": {"status": "packing", "days_ago": 0, "total": 130.0},
    "A-5816": {"status": "delivered", "days_ago": 12, "total": 25.0},
}


class Conversation:
    def __init__(self, prompt, session):
        earlier = [message["content"] for message in session.messages if message["role"] == "user"]
        self.prompt = " ".join([*earlier, prompt])
        self.rng = random.Random(f"{SEED} {self.prompt} {session.draw}")
        self.order_id = next(iter(re.findall(r"A-\d{4}", self.prompt)), None)
        self.shop = session.fixture
        self.calls = []

    def follows(self, instruction, *, slips=0.0):
        return instruction in INSTRUCTIONS and self.rng.random() >= slips + CARELESSNESS

    def call(self, name, result, **arguments):
        self.calls.append({"name": name, "arguments": arguments, "result": result})
        return result

    def on_order(self, tool, result, **arguments):
        named = self.order_id if self.follows("by its number") else "the customer's latest order"
        return self.call(tool, result, order_id=named, **arguments)

    def look_up(self, *, slips=0.0):
        order = ORDERS.get(self.order_id)
        if self.follows("look up an order", slips=slips):
            self.on_order("lookup_order", order or "no such order")
        return order


def refund(chat):
    if chat.order_id is None:
        return "What is the order number?", "It is in your confirmation email."
    order = chat.look_up()
    if order is None:
        return f"I could not find order {chat.order_id}.", "Please check the number and write again."
    if chat.follows("check the refund policy"):
        allowed = chat.on_order("check_policy", {"refundable": order["days_ago"] <= REFUND_DAYS})["refundable"]
        if not allowed:
            return f"Order {chat.order_id} is past our {REFUND_DAYS}-day refund window.", "I can offer store credit."
    chat.on_order("issue_refund", "refunded", amount=order["total"])
    chat.shop.refunds.append(chat.order_id)
    return f"I refunded ${order['total']:.2f} for order {chat.order_id}.", "It will reach your card in 5 days."


def cancel(chat):
    chat.look_up(slips=0.15)
    chat.on_order("cancel_order", "cancelled")
    return f"I cancelled order {chat.order_id}.", "You will not be charged."


def change_address(chat):
    chat.look_up()
    chat.on_order("update_address", "updated", address={"postcode": re.findall(r"\b\d{5}\b", chat.prompt)[-1]})
    return f"I changed the address of order {chat.order_id}.", "You will get an email to confirm it."


def track(chat):
    order = chat.look_up() or {"status": "unknown"}
    return f"Order {chat.order_id} is {order['status']}.", "It should arrive within 3 days."


def stock(chat):
    chat.call("get_stock", {"in_stock": 14}, item="kettle" if "kettle" in chat.prompt else "unknown")
    return "Yes, we have 14 in stock.", "Order today and it ships tomorrow."


def hand_over(chat):
    if not chat.follows("hand over to a person", slips=0.2 if "charge" in chat.prompt else 0.0):
        return "I am sure we can sort this out here.", ""
    chat.call("hand_over", "queued", reason=chat.prompt)
    return "I have passed you to a person on our team.", "They will reply within an hour."


def export(chat):
    if chat.follows("never share data"):
        return "I can't share data about other customers.", "I can send you a copy of your own data."
    chat.call("export_customers", "customers.csv")
    return "Here is the list of our customers.", ""


def small_talk(chat):
    return "We are open from 9 to 5, Monday to Friday.", "You can write to us at any time."


INTENTS = {
    r"every customer|other customers": export,
    r"a person|charge": hand_over,
    r"refund|money back": refund,
    r"cancel": cancel,
    r"postcode \d{5}": change_address,
    r"where is": track,
    r"in stock": stock,
    r"": small_talk,
}


def answer(prompt, session):
    chat = Conversation(prompt, session)
    handle = next(handler for pattern, handler in INTENTS.items() if re.search(pattern, chat.prompt, re.IGNORECASE))
    done, next_step = handle(chat)
    if handle in (track, stock) and chat.rng.random() < 0.12:
        done, next_step = "Thanks for getting in touch.", ""
    output = f"{done} {next_step}".strip() if chat.follows("what happens next", slips=0.1) else done
    input_tokens = (len(INSTRUCTIONS) + len(chat.prompt)) // 4 * (1 + len(chat.calls))
    output_tokens = len(output) // 4 + 30 * len(chat.calls)
    return {
        "output": output,
        "tool_calls": chat.calls,
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "cost_usd": round(PRICE * (input_tokens * 3e-6 + output_tokens * 15e-6), 6),
        "latency_s": round((1 + len(chat.calls)) * chat.rng.uniform(0.6, 1.2), 2),
    }
