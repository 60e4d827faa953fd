"""Whether the best match for an intent is good enough to send a message to.

A search may offer a poor match, since a model or a person chooses among the results. Nobody checks a route.
"""

from agent_reach.search.entries import Entry
from agent_reach.search.words import LIGHT, is_pair, whole_words

CLEAR_LEAD = 0.8  # The runner-up must score less than this share of the best.
_CLOSE_IN_MEANING = 0.4
_ENOUGH_SHARED = 1 / 3
# "Delete this user" and "create this user" are near in words and in meaning, and must never stand for each other.
_ACTIONS = [
    frozenset(whole_words(family))
    for family in (
        "delete remove erase drop purge destroy cancel revoke 删除 移除 取消 撤销",
        "update modify edit change set 更新 修改",
        "send 发送",
    )
]
_PLAIN_ACTIONS = frozenset[str]().union(*_ACTIONS, whole_words("add list read search"))


def fits(intent: str, entry: Entry, closeness: float) -> bool:
    asked = whole_words(intent)
    named = set(whole_words(" ".join(entry.names)))
    said = [whole_words(text) for text in (entry.description, *entry.examples)]
    known = named.union(*said, whole_words(" ".join(entry.context)))
    openings = named.union(*(words[:1] for words in said))
    for action in _ACTIONS:
        if (action & openings and action.isdisjoint(asked)) or (action & {*asked[:1]} and action.isdisjoint(known)):
            return False
    if closeness >= _CLOSE_IN_MEANING:
        return True
    words = list(dict.fromkeys(word for word in asked if word not in LIGHT))
    if not words:
        return False
    # One word is enough if it is what both are about. In Chinese that word can stand anywhere in a description.
    subjects = known if is_pair(words[0]) else openings.union(*(_without_light(one)[:1] for one in said))
    if words[0] in subjects and words[0] not in _PLAIN_ACTIONS:
        return True
    shared = [word for word in words if word in known]
    # A Chinese word brings with it a pair that straddles it and the next.
    return len(shared) > 1 and sum(1 + is_pair(word) for word in shared) >= _ENOUGH_SHARED * len(words)


def _without_light(words: list[str]) -> list[str]:
    return [word for word in words if word not in LIGHT]
