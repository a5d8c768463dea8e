"""Simulated production traffic for the example support suite."""

import random

# Each intent has its wordings and the tools that it takes.
INTENTS = {
    "track": (
        ["Has parcel {order} left the warehouse yet?", "My parcel {order} is late, when will it arrive?"],
        ["lookup_order"],
    ),
    "invoice": (
        ["I need an invoice for {order} with my company name", "Can you resend the invoice of {order}?"],
        ["lookup_order"],
    ),
    "stock": (
        ["Do you still sell the {thing} in a larger size?", "When will the {thing} be available again?"],
        ["get_stock"],
    ),
    "password": (["I forgot my password and the reset link has expired", "Password reset email never came"], []),
    "gift": (
        ["Kann ich {thing} als Geschenk verpacken lassen?", "Ist eine Geschenkverpackung für {thing} möglich?"],
        [],
    ),
    "coupon": (["优惠券{order}为什么不能使用？", "我的优惠券{order}已经过期了，可以延期吗？"], []),
}
THINGS = ["lamp", "desk", "scarf", "teapot", "rug"]


def trace(prompt, tools=(), **fields):
    calls = [tool if isinstance(tool, dict) else {"name": tool, "arguments": {}, "result": "ok"} for tool in tools]
    return {"prompt": prompt, "output": "Here is what I found for you.", "tool_calls": calls} | fields


def traffic(count, *, free_text=0, seed=0):
    """Healthy traces. `free_text` adds that many random words to each prompt, so that no two are alike."""
    rng = random.Random(seed)
    vocabulary = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(3, 9))) for _ in range(5000)]
    for _ in range(count):
        wordings, tools = rng.choice(list(INTENTS.values()))
        prompt = rng.choice(wordings).format(order=f"A-{rng.randrange(10_000):04}", thing=rng.choice(THINGS))
        opening, closing = rng.choice(["", "", "Hi, "]), rng.choice(["", "", "!"])
        yield trace(" ".join([opening + prompt + closing, *rng.choices(vocabulary, k=free_text)]), tools)
