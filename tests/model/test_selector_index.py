"""The index of selectors finds what a scan would."""

from hypothesis import given, settings
from hypothesis import strategies as st

from reslice.model.selector_index import SelectorIndex
from reslice.model.selectors import Requirement, selects

KEYS, VALUES = st.sampled_from("abc"), st.sampled_from(["", "x", "y"])
OPERATORS = st.sampled_from(["In", "In", "NotIn", "Exists", "DoesNotExist"])
REQUIREMENTS = st.builds(Requirement, KEYS, OPERATORS, st.lists(VALUES, max_size=3).map(tuple))
SELECTORS = st.lists(REQUIREMENTS, max_size=2).map(tuple)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(SELECTORS, max_size=6), st.dictionaries(KEYS, VALUES))
def test_it_finds_each_matching_selector_once_and_in_order(selectors, labels):
    index = SelectorIndex(range(len(selectors)), selectors.__getitem__)
    assert index.selecting(labels) == [n for n, it in enumerate(selectors) if selects(it, labels)]
