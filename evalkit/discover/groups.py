"""Near-duplicate prompts as groups, and a sample that is spread across their intents."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from evalkit.discover.similarity import gists, intents, leaders, turns
from evalkit.leakage.words import words
from evalkit.records.case import Case
from evalkit.records.score import Score
from evalkit.records.trace import Trace


@dataclass(frozen=True, kw_only=True, eq=False)
class Group:
    """It stands for `size` lines of the input. `near_case` is the id of a case that is worded much like it.

    `scores` has the judges' scores by a trace's index.
    """

    traces: list[Trace]
    size: int
    intent: int
    near_case: str | None
    scores: dict[int, list[Score]] = field(default_factory=dict)

    @property
    def typical(self) -> int:
        """The index of a trace with the commonest prompt, and with an answer if any has one."""
        counts = Counter(trace.prompt for trace in self.traces)
        merits = [(bool(trace.prompt), trace.error is None, counts[trace.prompt]) for trace in self.traces]
        return merits.index(max(merits))


def without_cases(traces: Sequence[Trace], cases: Sequence[Case]) -> list[Trace]:
    """Those whose prompt no case has word for word."""
    known = {_wording(case.prompt) for case in cases}
    is_new = {prompt: _wording(prompt) not in known for prompt in {trace.prompt or "" for trace in traces}}
    return [trace for trace in traces if is_new[trace.prompt or ""]]


def grouped(traces: Sequence[Trace], cases: Sequence[Case]) -> list[Group]:
    """The largest group first. Traces with no prompt are grouped by what they did."""
    texts = gists([*(case.prompt for case in cases), *(trace.prompt or _deeds(trace) for trace in traces)])
    case_ids = dict(zip(texts, (case.id for case in cases), strict=False))
    of_traces = texts[len(cases) :]
    # Cases lead, and then the commonest wordings, so that a group forms around its most typical prompt.
    distinct = list(dict.fromkeys([*case_ids, *(text for text, _ in Counter(of_traces).most_common())]))
    leader_of = {text: distinct[leader] for text, leader in zip(distinct, leaders(distinct), strict=True)}
    members = defaultdict(list)
    for text, trace in zip(of_traces, traces, strict=True):
        members[leader_of[text]].append(trace)
    order = sorted(members, key=lambda text: -len(members[text]))
    return [
        Group(traces=members[text], size=len(members[text]), intent=intent, near_case=case_ids.get(text))
        for text, intent in zip(order, intents(order), strict=True)
    ]


def across_intents(groups: Sequence[Group]) -> list[Group]:
    """The largest group of each intent, then the second of each, and so on. One that is near a case is left out."""
    new = [group for group in groups if not group.near_case and group.traces[0].prompt]
    places = list(turns([group.intent for group in new]))
    return [new[index] for index in sorted(range(len(new)), key=places.__getitem__)]


def _wording(prompt: str) -> str:
    return " ".join(words(prompt)) or prompt


def _deeds(trace: Trace) -> str:
    return " ".join([*(call.name for call in trace.tool_calls or []), trace.error or ""])
