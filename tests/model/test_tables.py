import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reslice.model.data import data_folder
from reslice.model.families import families
from reslice.model.tables import TableError, parse_table

# As in nos's default file: quoted models, block mappings, and its name for the whole 80 GB board.
NOS_STYLE = """\
- models: [ "A30" ]
  allowedGeometries:
    - 1g.6gb: 2
      2g.12gb: 1
- models: [ "NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-80GB-PCIe" ]
  allowedGeometries:
    - 1g.10gb: 7
    - 7g.79gb: 1
"""
HEAD = "- models: [A30]\n  allowedGeometries:\n"


def counts(table, model):
    return [dict(geometry.counts) for geometry in table.for_model(model)]


@pytest.mark.parametrize(
    "content",
    [
        NOS_STYLE,
        NOS_STYLE.replace("\n", "\r\n"),
        "\ufeff" + NOS_STYLE,
        "\ufeff# Ours\n" + NOS_STYLE,
        NOS_STYLE.encode("utf-16"),
        NOS_STYLE.encode("utf-8-sig"),
        f"---\n{NOS_STYLE}---\n",
        NOS_STYLE.replace(": 7", ':\t"7"  # seven').replace("1g.10gb", "1G.10GB"),
    ],
    ids=["plain", "CRLF", "BOM", "BOM, comment", "UTF-16", "BOM bytes", "documents", "typed"],
)
def test_a_nos_file_is_read_however_it_was_saved(content):
    table = parse_table({"known_mig_geometries.yaml": content})
    assert counts(table, "NVIDIA A30") == [{"1g.6gb": 2, "2g.12gb": 1}]
    assert counts(table, "NVIDIA A100 80GB PCIe") == [{"1g.10gb": 7}, {"7g.80gb": 1}]
    assert table.for_model("NVIDIA A100-SXM4-40GB") is None


def test_entries_for_one_model_add_up_across_keys():
    table = parse_table({"b": HEAD + "  - 1g.6gb.me: 1", "a": HEAD + "  - 4g.24gb: 1"})
    assert counts(table, "a30") == [{"4g.24gb": 1}, {"1g.6gb+me": 1}]


def test_an_empty_list_restricts_nothing_and_an_entry_with_no_geometry_allows_nothing():
    assert parse_table({"k": "[]"}).for_model("A30") is None
    assert parse_table({"k": HEAD + "    []"}).for_model("A30") == ()


def test_a_layout_is_covered_if_its_counts_fit():
    (geometry,) = parse_table({"k": NOS_STYLE}).for_model("A30")
    assert geometry.covers({"1g.6gb": 1, "2g.12gb": 1})
    assert not geometry.covers({"1g.6gb": 3})
    assert not geometry.covers({"4g.24gb": 1})


BROKEN = [
    ("", 1, "the file is empty; remove the key, or write []"),
    ("# later\n", 1, "the file is empty"),
    ("A30:\n  - 1g.6gb: 4", 1, "expected a list of entries, each starting with '- models:'"),
    ("- models: [A30]", 1, "the entry lacks allowedGeometries"),
    ("- models: [A30]\n  geometries: []", 2, "unknown field 'geometries'"),
    ("- models: A30\n  allowedGeometries: []", 1, "expected a list of models, such as [A30]"),
    ("- models: []\n  allowedGeometries: []", 1, "the list of models is empty"),
    (HEAD + "  - 1g.6: 4", 3, "'1g.6' is not a profile name"),
    (HEAD + "  - {1g.6gb:4}", 3, "put a space after the colon"),
    (HEAD + "  - 1g.6gb:\xa04", 3, "expected a geometry such as {1g.10gb: 7}, not '1g.6gb:\\xa04'"),
    (HEAD + "  - 1g.6gb:\xa02\n    2g.12gb: 1", 4, "not a no-break one"),
    (HEAD + "  - 1g.6gb: 0", 3, "must be a whole number from 1 to 999, not '0'"),
    (HEAD + "  - 1g.6gb: 1.5", 3, "not '1.5'"),
    (HEAD + "  - 1g.6gb:", 3, "expected a count for 1g.6gb"),
    (HEAD + "  - 1g.6gb: 4\n    1g.6gb: 2", 4, "'1g.6gb' appears twice; is a '-' missing?"),
    (HEAD + "\t- 1g.6gb: 4", 3, "found a tab"),
    (HEAD + "  - {1g.6gb: 4\n  - {}", 4, "from line 3"),
    (HEAD + "  - *other", 3, "undefined alias"),
    ((HEAD + "  - {} # é").encode("cp1252"), 3, "save the file as UTF-8"),
    ("&loop [*loop]", 1, "expected an entry"),
    ("- " * 100_000, 1, "nested more than 8 deep"),
    (HEAD + "  - 1g.6gb: " + "9" * 100_000, 3, "expected a count for 1g.6gb, not '999"),
    (HEAD + "  - 1g.6gb: 5\n" * 1001, 1, "more than 1000 geometries for 'A30'"),
    ("%TAG !a! b\n" * 25_000, 1, "the keys together hold more than 256 KiB"),
]


@pytest.mark.parametrize(("content", "line", "cause"), BROKEN, ids=[row[2] for row in BROKEN])
def test_an_error_names_key_line_and_cause(content, line, cause):
    with pytest.raises(TableError) as caught:
        parse_table({"good.yaml": NOS_STYLE, "our.yaml": content})
    assert str(caught.value).startswith(f"key our.yaml, line {line}: ")
    assert cause in str(caught.value)


def test_the_size_is_bounded_over_all_keys():
    with pytest.raises(TableError, match="key c, line 1: the keys together hold more than 256"):
        parse_table(dict.fromkeys("abc", "[]" + " " * 100_000))


def test_the_complete_tables_of_all_families_fit_together_even_in_utf_16():
    paths = (data_folder("geometries") / "allowed").glob("*.yaml")
    table = parse_table({path.name: path.read_text().encode("utf-16") for path in paths})
    assert all(table.for_model(m) for f in families() if f.profiles for m in f.models)


def aliased(times):
    """A file whose size grows with `times`, and whose meaning with the cube of it."""
    models, geometries = ", *m" * (times - 1), ", *g" * (times - 1)
    entry = f"{{models: [&m A30{models}], allowedGeometries: [&g {{1g.6gb: 4}}{geometries}]}}"
    return f"[&e {entry}{', *e' * (times - 1)}]"


def test_an_alias_shares_a_geometry_without_repeating_it():
    assert counts(parse_table({"k": aliased(3)}), "A30") == [{"1g.6gb": 4}]


@pytest.mark.parametrize(
    "files",
    [{"k": aliased(5000)}, {f"k{number}": aliased(27) for number in range(2000)}],
    ids=["in one key", "spread over many"],
)
def test_an_alias_bomb_is_refused(files):
    with pytest.raises(TableError, match="more than 20000 pairs"):
        parse_table(files)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    st.integers(0, len(NOS_STYLE)),
    st.integers(0, 5),
    st.text(max_size=4) | st.text("-:[]{}&*!|>'\"%?#\n\t ,", max_size=6),
)
def test_a_damaged_file_gives_a_table_or_one_printable_line(at, length, insert):
    try:
        table = parse_table({"k": NOS_STYLE[:at] + insert + NOS_STYLE[at + length :]})
    except TableError as error:
        outcome = str(error)
    else:
        outcome = " ".join(str(g) for allowed in table.geometries.values() for g in allowed)
    assert outcome.isprintable()
