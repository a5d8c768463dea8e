"""A simulated judge with no noise. It marks an answer down if it does not say when the refund will arrive."""


def score(name, case, trace):
    if name == "Refusal":
        return float("can't" in trace.output)
    if name in ("GoalSuccessRate", "Helpfulness"):
        return 0.94 if "days" in trace.output else 0.82
    return 1.0
