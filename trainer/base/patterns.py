"""Pieces of regular expressions."""


def possessive(pattern: str, quantifier: str = "*") -> str:
    """Repeats a pattern as often as it matches, and gives nothing back.

    Before 3.11.5, as in Debian 12, Python goes on from wherever the last try has failed. A final
    branch that never matches takes it back to where that try began.
    """
    return f"(?:{pattern}|(?!)){quantifier}+"
