"""Near-duplicate prompts in groups, and the groups by intent. Both take time in step with the input."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from evalkit.leakage.copied_cases import words
from evalkit.records.case import Case
from evalkit.records.score import Score
from evalkit.records.trace import Trace

ALIKE = 0.7  # the share of their three-character pieces that near-duplicates have in common

_BANDS, _ROWS = 16, 4
_MOST_CHARACTERS = 2000
_BATCH = 500
_TEMPLATE_SHARE = 0.9
_TEMPLATE_WORDINGS = 20
_TEMPLATE_WORDS = 15
_DIMENSIONS = 256
_MOST_INTENTS = 40
_SAME_INTENT = 0.3  # the cosine at which two texts need no centre each
_FITTED_ON = 5000
_FITTING_ROUNDS = 8


@dataclass(frozen=True, kw_only=True, eq=False)
class Group:
    """The traces of near-duplicate prompts.

    Attributes:
        size: How many lines of the input it stands for.
        intent: A number that groups with the same words share.
        near_case: The id of a case that is worded much like it.
        scores: The judges' scores, by a trace's index.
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


def gists(prompts: Sequence[str]) -> list[str]:
    """Each prompt's words, less what says nothing of its intent: numbers, ids, and a template around them all."""
    distinct = {prompt: tuple(map(_masked, words(prompt))) for prompt in set(prompts)}
    template = _template(set(distinct.values()))
    short = {
        prompt: " ".join([word for word in its_words if word not in template] or its_words) or prompt.strip()
        for prompt, its_words in distinct.items()
    }
    return [_ends(short[prompt]) for prompt in prompts]


def _template(wordings: set[tuple[str, ...]]) -> set[str]:
    """The words that nearly all wordings share, if they are too many to be one popular request."""
    counts = Counter(chain.from_iterable(map(set, wordings)))
    least = max(_TEMPLATE_WORDINGS, _TEMPLATE_SHARE * len(wordings))
    shared = {word for word, count in counts.items() if count >= least}
    return shared if len(shared) >= _TEMPLATE_WORDS else set()


def _masked(word: str) -> str:
    return word if word.isalpha() or not any(map(str.isdigit, word)) else "0"


def _ends(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else text[:half] + text[-half:]


def leaders(texts: Sequence[str]) -> list[int]:
    """For each text, the index of an earlier one that it nearly repeats, or else its own.

    Each is compared with leaders only, so a chain of small differences cannot join two unlike texts.
    """
    signatures = np.concatenate([_signatures(texts[at : at + _BATCH]) for at in range(0, len(texts), _BATCH)])
    keys = signatures.reshape(len(texts), _BANDS, _ROWS) @ _odd_numbers(_ROWS)
    leader_of_key: dict[int, int] = {}
    found = []
    for index, row in enumerate(keys):
        bands = row.tolist()
        candidates = sorted({leader_of_key[key] for key in bands if key in leader_of_key})
        alike = (signatures[candidates] == signatures[index]).sum(1)
        if candidates and alike.max() >= ALIKE * _BANDS * _ROWS:
            found.append(candidates[alike.argmax()])
        else:
            found.append(index)
            leader_of_key |= dict.fromkeys((key for key in bands if key not in leader_of_key), index)
    return found


def _signatures(texts: Sequence[str]) -> NDArray[np.uint32]:
    """MinHash: two texts agree in a column as often as they share a piece."""
    padded = [f" {text} ".ljust(3) for text in texts]
    codes = np.frombuffer("".join(padded).encode("utf-32-le", "replace"), np.uint32).astype(np.uint64)
    pieces: NDArray[np.uint64] = (codes[:-2] << 42 | codes[1:-1] << 21 | codes[2:]).astype(np.uint64)
    ends = np.cumsum([len(text) for text in padded])
    pieces = np.delete(pieces, np.concatenate([ends[:-1] - 2, ends[:-1] - 1])) * _odd_numbers(1)
    pieces ^= pieces >> 32
    starts = np.append(0, ends[:-1]) - 2 * np.arange(len(texts))
    columns = [np.minimum.reduceat(pieces * factor, starts) >> 32 for factor in _odd_numbers(_BANDS * _ROWS)]
    return np.stack(columns, axis=1).astype(np.uint32)


def _odd_numbers(count: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)


def intents(texts: Sequence[str]) -> list[int]:
    """A number for each text, the same for those that use the same words: k-means over their TF-IDF vectors."""
    if not texts:
        return []
    counts = Counter(chain.from_iterable(set(text.split()) for text in texts))
    # A word that only one text has, such as a name, says nothing of what it shares with the others.
    rarity = {word: math.log(len(texts) / count) * (1 if count > 1 else 0.3) for word, count in counts.items()}
    sample = _vectors(texts[:: math.ceil(len(texts) / _FITTED_ON)], rarity)
    centres = _spread_out(sample, min(_MOST_INTENTS, math.ceil(3 * math.sqrt(len(texts)))))
    for _ in range(_FITTING_ROUNDS):
        nearest = (sample @ centres.T).argmax(1)
        centres = _unit(np.eye(len(centres), dtype=np.float32)[nearest].T @ sample)
    batches = (_vectors(texts[at : at + _FITTED_ON], rarity) for at in range(0, len(texts), _FITTED_ON))
    return [intent for batch in batches for intent in (batch @ centres.T).argmax(1).tolist()]


def _vectors(texts: Sequence[str], rarity: dict[str, float]) -> NDArray[np.float32]:
    vectors = np.zeros((len(texts), _DIMENSIONS), np.float32)
    for row, text in enumerate(texts):
        for word in dict.fromkeys(text.split()):
            code = crc32(word.encode(errors="replace"))
            vectors[row, code % _DIMENSIONS] += rarity[word] if code >> 31 else -rarity[word]
    return _unit(vectors)


def _unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    unit: NDArray[np.float32] = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
    return unit


def _spread_out(vectors: NDArray[np.float32], most: int) -> NDArray[np.float32]:
    """Each is the one least like those before it, so that a rare intent gets a centre too."""
    chosen, likeness = [0], np.where(vectors.any(1), -1.0, 1.0)
    for _ in range(most - 1):
        likeness = np.maximum(likeness, vectors @ vectors[chosen[-1]])
        if likeness.min() >= _SAME_INTENT:
            break
        chosen.append(int(likeness.argmin()))
    return vectors[chosen]


def turns(groups: Sequence[object]) -> Iterator[int]:
    """For each item, how many of its group came before it. Sorting by that takes one from each group in turn."""
    seen: Counter[object] = Counter()
    for group in groups:
        yield seen[group]
        seen[group] += 1
