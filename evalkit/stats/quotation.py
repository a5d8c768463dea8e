"""Whether a document quotes a text at such length that chance or a stock phrase does not explain it."""

from collections.abc import Iterator, Sequence

from evalkit.stats.words import is_unspaced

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


class Document:
    """A block is `LEAST_WORDS` words in a row."""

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
