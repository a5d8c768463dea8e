"""Text as words, in any script, without its case, punctuation and line breaks."""

import unicodedata
from functools import lru_cache

_APOSTROPHES = "'’ʼ"
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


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
    """In a script that is written without spaces, each character is a word."""
    return unicodedata.normalize("NFKC", text).casefold().translate(_SPACING).split()


@lru_cache(maxsize=2**16)
def is_unspaced(word: str) -> bool:
    return not word.isascii() and unicodedata.name(word[0], "").startswith(_UNSPACED_SCRIPTS)
