"""Input that is nearly right, which gets much further into a parser than noise does."""

import copy
import json
import socket

from hypothesis import Phase, settings
from hypothesis import strategies as st

from tests.robustness.test_fuzzing import SCALE

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this through test_fuzzing.py, which walls it in."

AWKWARD = [None, True, 0, -1, 2**31, 2**63, 10**30, 1e308, 0.5, "", " ", "\0", "\ud800", "a\r\nb", "é中", "x" * 300]
AWKWARD += [[], {}, [[]], [None], {"": None}, "#", {"$ref": "#"}, "{", "%", "../", "@", "*"]
VALUES = st.sampled_from(AWKWARD) | st.recursive(
    st.sampled_from(AWKWARD) | st.text(max_size=8) | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)


def examples(count):
    return settings(max_examples=count * SCALE, phases=[Phase.generate])


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@st.composite
def altered(draw, *samples):
    """One of the samples, with up to three of its parts dropped, replaced, or copied from elsewhere in it."""
    chance = draw(st.randoms(use_true_random=True))
    holder = [copy.deepcopy(chance.choice(samples))]
    for _ in range(chance.choice([1, 1, 2, 3])):
        places = list(_places(holder))
        (parent, key), (other, other_key) = chance.choice(places), chance.choice(places)
        if parent is not holder and chance.random() < 0.2:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(other[other_key] if chance.random() < 0.25 else draw(VALUES))
    return holder[0]


@st.composite
def damaged(draw, texts):
    """Bytes with a stretch replaced."""
    text, chance = draw(texts), draw(st.randoms(use_true_random=True))
    start = chance.randint(0, len(text))
    pieces = [b"[" * 5000, b"9" * 5000, b"1e999", b"\xff", b"\\ud800", *(bytes([one]) for one in b"\n\r\t\0&*!:-?'\"")]
    return text[:start] + draw(st.binary(max_size=3) | st.sampled_from(pieces)) + text[start + chance.randint(0, 4) :]


def bodies(*samples):
    texts = altered(*samples).map(lambda value: json.dumps(value).encode())
    return st.one_of(texts, texts.map(bytes), texts.map(bytes), damaged(texts))
