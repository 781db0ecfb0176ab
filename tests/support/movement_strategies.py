"""Hypothesis strategies for moving data. They stand apart so that no rank imports hypothesis."""

from hypothesis import settings
from hypothesis import strategies as st

from support.movement import DTYPES, LAYOUTS

seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)


def drawn_forms(size):
    """A strategy for a dtype, a row shape, and an input and an output layout for each rank."""
    layouts = st.lists(st.sampled_from(LAYOUTS), min_size=size, max_size=size)
    rows = st.lists(st.integers(0, 4), max_size=3).map(tuple)
    return st.tuples(st.sampled_from(DTYPES), rows, layouts, layouts)


def drawn_counts(length):
    count = st.integers(0, 5) | st.sampled_from([40, 700])
    return st.lists(count, min_size=length, max_size=length)
