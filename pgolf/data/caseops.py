"""CaseOps: text in lower case, with markers that record its ASCII capitals. A word then needs one piece, not three."""

import re

TITLE, ALL_CAPITALS, NEXT_CAPITAL, ESCAPE = MARKERS = "\ue001", "\ue002", "\ue003", "\ue004"

_WORD_WITH_CAPITAL = re.compile("(?<![A-Za-z])[a-z]*[A-Z][A-Za-z]*")
_CAPITAL = re.compile("[A-Z]")
_MARKER = re.compile(f"[{TITLE}-{ESCAPE}]")
_MARKED = re.compile(f"{ESCAPE}(.)|{ALL_CAPITALS}([a-z]*)|[{TITLE}{NEXT_CAPITAL}]([a-z]?)")


def fold_case(text: str) -> str:
    return _WORD_WITH_CAPITAL.sub(_fold_word, _MARKER.sub(ESCAPE + r"\g<0>", text))


def restore_case(folded: str) -> str:
    """The inverse of `fold_case`. A marker with no letter after it, as a model may write, is dropped."""
    return _MARKED.sub(_restore, folded)


def is_folded(text: str) -> bool:
    """Whether it has no capitals, but markers that stand for some."""
    return not _CAPITAL.search(text) and bool(_CAPITAL.search(restore_case(text)))


def _restore(match: re.Match[str]) -> str:
    escaped, word, letter = match.groups(default="")
    return escaped + (word + letter).upper()


def _fold_word(match: re.Match[str]) -> str:
    word = match[0]
    if len(word) > 1 and word.isupper():
        return ALL_CAPITALS + word.lower()
    marked = word[0] + _CAPITAL.sub(NEXT_CAPITAL + r"\g<0>", word[1:])
    return TITLE + marked.lower() if word[0].isupper() else marked.lower()
