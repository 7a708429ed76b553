import pytest

from reslice.cli.agent import _xids


@pytest.mark.parametrize(
    ("text", "ignored"),
    [
        ("13,79", [13, 79]),
        (" 13, 79, ", [13, 79]),
        ("79\n", [79]),
        ("ALL", [13, 48, 79]),
        ("none", []),
        ("", []),
    ],
)
def test_the_ignored_xids_are_read_as_people_type_them(text, ignored):
    assert [xid for xid in (13, 48, 79) if xid in _xids(text)] == ignored
