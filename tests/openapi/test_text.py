"""Reading YAML."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.model.errors import ReachError
from agent_reach.model.text import read_document

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.characters(max_codepoint=0xD7FF)),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("abc<1 ", max_size=5), inner),
    max_leaves=10,
)


def read(text):
    return read_document(text.encode(), "a.yaml")


@given(VALUES)
def test_json_is_read_as_yaml_unchanged(value):
    assert read(json.dumps(value)) == value


def test_scalars_follow_yaml_1_2_and_keys_are_text():
    assert read("200: [no, 12:30, 007, 2024-01-01, 1.5, -3, ~, TRUE, '1', !!str 2, !!float 3, 1e999]") == {
        "200": ["no", "12:30", "007", "2024-01-01", 1.5, -3, None, True, "1", "2", 3.0, "1e999"]
    }
    assert [read(text) for text in ("", "# a comment", "---\na: 1\n---\n")] == [None, None, {"a": 1}]


def test_anchors_and_merges_mean_what_they_do_elsewhere():
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 0, <<: [*a, *b]}\nd: [*a]"
    assert read(text) == yaml.safe_load(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: 1\na: 2", "line 2, column 1: the key 'a' appears twice"),
        ("a: {{ name }}", "a key must be text"),
        ("a: &a [*a]", "no anchor &a"),
        ("a: !!binary aGk=", "is not understood"),
        ("a: !Ref b", "!Ref is not understood"),
        ("a: 1\n---\nb: 2", "a second document"),
        ("a:\n\tb: 1", "not tabs"),
        ("[" * 101 + "]" * 101, "nested too deeply"),
        ("n0: &n0 [1]\n" + "".join(f"n{n + 1}: &n{n + 1} [*n{n}, *n{n}]\n" for n in range(30)), "aliases are expanded"),
    ],
)
def test_what_is_ambiguous_or_endless_is_refused_with_the_cause(text, cause):
    with pytest.raises(ReachError) as refusal:
        read(text)
    assert cause in refusal.value.message
