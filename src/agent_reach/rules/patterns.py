"""What a regular expression may cost, judged from its text."""

import re

_TOKEN = re.compile(r"\\[pP]\{[^{}]*\}|\\.|\[(?:\\.|[^\]\\[])*\]|\{(\d{1,9})(?:,(\d{0,9}))?\}|.", re.DOTALL)
_BACKTRACKS = re.compile(r"\(\?(?:<?[=!]|[>(]|P[=>])|\\[1-9bBgkKG]|[*+?}]\+")


def width(pattern: str) -> int:
    """Its length with counted repeats written out. A linear engine takes at most so many steps for each character."""
    groups, last = [0], 0
    for token in _TOKEN.finditer(pattern):
        if token[1]:
            more = last * max(int(token[2] or token[1]) - 1, 0)
            groups[-1] += more
            last = min(last + more, 2**32)
        elif token[0] == "(":
            groups.append(0)
        elif token[0] not in "*+?^$|":
            last = groups.pop() if token[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return max(sum(groups), 1)


def backtracks(pattern: str) -> bool:
    """Whether it has look-around, back-references or the like, which no linear engine can match."""
    return _BACKTRACKS.search(pattern) is not None
