"""What a run spent."""

from collections.abc import Sequence

from evalkit.records.base import total
from evalkit.records.run import Cost, Finding, Run
from evalkit.records.score import Score
from evalkit.records.trace import Draw


def cost_of(draws: Sequence[Draw], scores: Sequence[Score], *, agent_calls: int) -> Cost:
    """Give only the draws that this run paid for. A total is unknown unless every answered call reported its part."""
    answered = [draw for draw in draws if draw.error is None or draw.cost_usd is not None]
    judged = [score for score in scores if score.calls and (score.status == "scored" or score.input_tokens)]
    return Cost(
        agent_calls=agent_calls,
        judge_calls=sum(score.calls for score in scores),
        agent_input_tokens=total([draw.input_tokens for draw in answered]),
        agent_output_tokens=total([draw.output_tokens for draw in answered]),
        agent_usd=total([draw.cost_usd for draw in answered]),
        judge_input_tokens=total([score.input_tokens for score in judged]),
        judge_output_tokens=total([score.output_tokens for score in judged]),
        judge_usd=total([score.cost_usd for score in judged]),
    )


def unseen_spending(run: Run, max_usd: float | None) -> list[Finding]:
    """A cap in dollars cannot see calls that report no cost."""
    spenders = (
        ("agent", run.cost.agent_calls, run.cost.agent_usd),
        ("judge", run.cost.judge_calls, run.cost.judge_usd),
    )
    return [
        Finding(
            level="warning",
            message=f"The cost of the {name}'s calls is unknown, so run.max_usd did not limit them.",
            remedy="Set run.max_calls too.",
        )
        for name, calls, usd in spenders
        if max_usd is not None and calls and usd is None
    ]
