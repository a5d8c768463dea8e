"""The search for cases whose text was copied into the agent's prompt or rules files."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from evalkit.records.base import written
from evalkit.records.errors import InputError
from evalkit.records.run import Finding
from evalkit.records.settings import Suite
from evalkit.records.wording import counted, listed
from evalkit.store.files import read_text
from evalkit.store.suite import (
    ADDITIONS_FOLDER,
    BASELINE_FILE,
    FROZEN_FILE,
    LABELS_FILE,
    REPLAY_FILE,
    RULES_FILES,
    repository_root,
)

_APOSTROPHES = "'’ʼ"
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")

LEAST_WORDS = 5
PASSAGE_WORDS = 14  # a longer text is quoted if this much of it is, in a row
_LEAST_SUBSTANCE = 3
_PASSAGE_CHARACTERS = 30  # the same, in a script without spaces

# Words of four letters or more that say nothing about a particular case.
_EVERYDAY_TEXT = """
    able about after afraid again also another answer anything apologize assist assistant been before cannot cant
    could didnt does doesnt done dont each else enough every free from further good great happy have hello help here
    information into isnt just know like make many more morning much must need only other please question questions
    request should some something sorry sure tell than thank thanks that thats their them then there these they this
    today unable understand unfortunately very want welcome were what whats when where which will with wont would
    your youre
"""
_EVERYDAY = frozenset(_EVERYDAY_TEXT.split())

# Not prompts.txt, which is more often a list of users' prompts than the agent's own.
PROMPT_FILES = ("prompt.*", "*[-_.]prompt.*", "system.md", "system.txt", "instructions.*", "rules.md", "prompts")

_BOILERPLATE_CASES = 3  # a passage that this many cases share is a template or a stock reply
_ESCAPE = re.compile(r"\\(?:[nrt]|u([0-9a-fA-F]{4}))")
_NOT_THE_AGENTS = {ADDITIONS_FOLDER, ".evalkit", ".git", "__pycache__"}


class _Spacing(dict[int, str]):
    """A table for `str.translate` that fills itself as characters turn up."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if character in _APOSTROPHES or category == "Cf":
            self[code] = ""
        elif category[0] not in "LMN":
            self[code] = " "
        else:
            self[code] = f" {character} " if is_unspaced(character) else character
        return self[code]


_SPACING = _Spacing()


def words(text: str) -> list[str]:
    """The text's words, without case or punctuation. In a script without spaces, each character is a word."""
    return unicodedata.normalize("NFKC", text).casefold().translate(_SPACING).split()


@lru_cache(maxsize=2**16)
def is_unspaced(word: str) -> bool:
    return not word.isascii() and unicodedata.name(word[0], "").startswith(_UNSPACED_SCRIPTS)


class Document:
    """One of the agent's files, indexed by its blocks: every `LEAST_WORDS` words in a row."""

    def __init__(self, words: Sequence[str]) -> None:
        self._text = f" {' '.join(words)} "
        self.blocks = set(_every_block(words))

    def passages(self, words: Sequence[str]) -> list[str]:
        """The distinctive passages of a text, of one block or more, that this document holds too."""
        length = min(len(words), _PASSAGE_CHARACTERS if is_unspaced(words[len(words) // 2]) else PASSAGE_WORDS)
        shared = bytes(map(self.blocks.__contains__, _every_block(words)))
        whole = bytes([True]) * (length - LEAST_WORDS + 1)
        if whole not in shared:
            return []
        windows = (words[start : start + length] for start in range(len(shared)) if shared.startswith(whole, start))
        passages = (" ".join(window) for window in windows if _substance(window) >= _LEAST_SUBSTANCE)
        return [passage for passage in passages if f" {passage} " in self._text]


def telltale_blocks(words: Sequence[str]) -> list[tuple[str, ...]]:
    """Any passage holds one of these few whole, so most texts are cleared by a look-up or two."""
    stride = PASSAGE_WORDS - LEAST_WORDS + 1
    return [tuple(words[start : start + LEAST_WORDS]) for start in range(0, len(words) - LEAST_WORDS + 1, stride)]


def _every_block(words: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return zip(*[words[start:] for start in range(LEAST_WORDS)], strict=False)


def _substance(words: Sequence[str]) -> float:
    return sum(map(_weight, set(words)))


def _weight(word: str) -> float:
    if is_unspaced(word):
        return 0.25
    if len(word) >= 3 and any(map(str.isdigit, word)):
        return 2
    return len(word) >= 4 and word not in _EVERYDAY


def copied_case_findings(suite: Suite) -> Iterator[Finding]:
    named, unmatched = _named_files(suite)
    for pattern in unmatched:
        message = f'gate.agent_files has "{pattern}", which matches no file, so it was not searched for leaked cases.'
        yield Finding(
            code="agent_files_unmatched",
            level="warning",
            message=message,
            remedy="Give the path from the suite's folder.",
        )
    documents = {}
    for path in sorted(named | _usual_files(suite)):
        try:
            documents[_shown(path, suite)] = Document(_words(read_text(path)))
        except InputError as error:
            if path in named:
                yield Finding(
                    code="agent_file_unreadable", level="warning", message=f"Not searched for leaked cases: {error}."
                )
    for name, case_ids in _quoted_cases(suite, documents).items():
        yield Finding(
            code="case_copied",
            level="warning",
            message=f"{name} holds text from {counted(len(case_ids), 'case')}: {listed(case_ids)}.",
            remedy="An agent that is shown a case can pass it by rote. Take the text out, or reword the case.",
            case_ids=case_ids,
        )


def _quoted_cases(suite: Suite, documents: dict[str, Document]) -> dict[str, list[str]]:
    blocks = {block for document in documents.values() for block in document.blocks}
    texts = (
        (case, written(text))
        for case in suite.cases
        for text in (*case.inputs, case.user, case.reference)
        if text and blocks
    )
    found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for case, text in texts:
        if not blocks.isdisjoint(telltale_blocks(case_words := _words(text))):
            for name, document in documents.items():
                found[name][case.id].update(document.passages(case_words))
    quoted = {}
    for name, passages in found.items():
        sharers = Counter(passage for of_case in passages.values() for passage in of_case)
        quoted[name] = [
            case_id
            for case_id, of_case in passages.items()
            if any(sharers[passage] < _BOILERPLATE_CASES for passage in of_case)
        ]
    return {name: case_ids for name, case_ids in quoted.items() if case_ids}


def _words(text: str) -> list[str]:
    """A prompt in code or JSON spells out its line breaks, and often its accents."""
    return words(_ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else " ", text))


def _named_files(suite: Suite) -> tuple[set[Path], list[str]]:
    """The files that `gate.agent_files` names, and its patterns that name none."""
    matches = {pattern: _files(suite, suite.agent_folder, pattern) for pattern in suite.settings.gate.agent_files}
    return set().union(*matches.values()), [pattern for pattern, files in matches.items() if not files]


def _usual_files(suite: Suite) -> set[Path]:
    places = [(repository_root(suite.settings.agent, suite.agent_folder), pattern) for pattern in RULES_FILES]
    places += [(suite.agent_folder, pattern) for pattern in (*RULES_FILES, *PROMPT_FILES)]
    return set().union(*(_files(suite, folder, pattern) for folder, pattern in places))


def _files(suite: Suite, folder: Path, pattern: str) -> set[Path]:
    """A folder stands for every file in it. The suite's own files hold its cases by right."""
    full = Path(pattern)
    # Before Python 3.13, a pattern must be relative and not empty, and `**` must stand alone.
    relative = re.sub(r"\*\*+(?=[^/*])", "**/*", str(full.relative_to(full.anchor)))
    try:
        matches = list((folder / full.anchor).glob(relative)) if relative != "." else [folder]
    except ValueError:
        return set()
    paths = [path for match in matches for path in (match.rglob("*") if match.is_dir() else [match])]
    files = {path.resolve() for path in paths if path.is_file() and _NOT_THE_AGENTS.isdisjoint(path.parts[-3:])}
    own = (suite.settings.cases, suite.settings.labels or LABELS_FILE, BASELINE_FILE, FROZEN_FILE, REPLAY_FILE)
    return files and files - {(suite.agent_folder / name).resolve() for name in own}


def _shown(path: Path, suite: Suite) -> str:
    return Path(os.path.relpath(path, repository_root(suite.settings.agent, suite.agent_folder))).as_posix()
