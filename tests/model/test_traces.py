import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reslice.model import traces
from reslice.model.traces import Job, TraceError, format_trace, parse_trace

PROFILES = ("1g.10gb", "1g.10gb+me", "3g.40gb")
HEADER = "name,arrival_s,duration_s,profile,count\n"
PLAIN = HEADER + "a,0,1500.5,1g.10gb+me,2\nb,30,60,3g.40gb,1\n"
JOBS = (Job("a", 0, 1500.5, "1g.10gb+me", 2), Job("b", 30, 60, "3g.40gb", 1))


def parsed(text):
    return parse_trace(text if isinstance(text, bytes) else text.encode(), PROFILES)


FORMS = {
    "plain": PLAIN,
    "written by us": format_trace(JOBS),
    "BOM and CRLF": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": PLAIN.replace("\n", "\r"),
    "UTF-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "semicolons and decimal commas": "sep=;\n" + PLAIN.replace(",", ";").replace("0.5", "0,5"),
    "title and blank rows": "Jobs, by name\n,,,,\n" + PLAIN.replace("\nb", "\n\n,,,,\nb") + "\n",
    "padded": PLAIN.replace(",", " ,  "),
    "two files joined": PLAIN.replace("\nb", f"\n{HEADER}b"),
    "resource names": PLAIN.replace("1g.10gb+me", "nvidia.com/mig-1g.10gb.me").replace(
        "3g", "MIG 3G"
    ),
    "grouped digits": PLAIN.replace("1500.5", '"1,500.50"'),
    "rearranged": (
        "Note,COUNT,Profile,Duration (s),Arrival_S,Name,\n"
        '"two\nlines, caf\xe9",,3g.40gb,6e1,30,b,\n'
        ",2.0,1g.10gb+me,1500.5,0,a,\n"
    ).encode("cp1252"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_trace_means_the_same_however_a_spreadsheet_saves_it(form):
    assert parsed(FORMS[form]) == (JOBS, True)


def test_without_a_count_column_each_pod_asks_for_one_slice():
    assert parsed("name,arrival_s,duration_s,profile\nb,30,60,3g.40gb") == (JOBS[1:], False)


@pytest.mark.parametrize(
    ("delimiter", "cell", "other", "seconds"),
    [
        (",", "1.500", "0", 1.5),
        (",", '"1,500"', "0.5", 1500),
        (";", "1,500", "0,5", 1.5),
        (";", "1.500", "0,5", 1500),
        (";", "0,500", "0", 0.5),
        (";", "1 500", "0", 1500),
        (";", "1.500.000", "0", 1_500_000),
    ],
)
def test_other_cells_settle_what_a_separator_means(delimiter, cell, other, seconds):
    text = HEADER.replace(",", delimiter) + delimiter.join(["a", other, cell, "3g.40gb", "1"])

    assert parsed(text).jobs[0].duration_s == seconds


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "found no header"),
        (b"PK\x03\x04\x00\xff" * 50, "save the trace as CSV"),
        ("a,0,60,3g.40gb,1", "found no header"),
        (HEADER, "no pod below the header"),
        ("title\nname,arrival_s,duration_min,profile", "line 2: the header lacks duration_s"),
        ("name,arrival_s,duration_s,profile,Name", "exactly one column named name"),
        (HEADER + 'a,0,"1,500",3g.40gb,1', "line 2: duration_s is '1,500'.*write 1500 or 1,5000"),
        (HEADER.replace(",", ";") + "a;0;1.500;3g.40gb;1", "may mean 1500 or 1.5"),
        (HEADER + "a,0,1,5,3g.40gb,1", "line 2: 6 cells under a header of 5"),
        (HEADER + "a,0:30,60,3g.40gb,1", "line 2: arrival_s is '0:30'; write seconds"),
        (HEADER + "a,nan,60,3g.40gb,1", "arrival_s is 'nan'"),
        (HEADER + "a,-1,60,3g.40gb,1", "arrival_s is '-1'"),
        (HEADER + "a,1800000000000,60,3g.40gb,1", "write seconds, from 0"),
        (HEADER + "a,0,0,3g.40gb,1", "duration_s is '0'; write seconds, above 0"),
        (HEADER + "a,0,1e999,3g.40gb,1", "duration_s is '1e999'"),
        (HEADER + "a,0,60,3g.40gb,1.5", "count is '1.5'; write a whole number"),
        (HEADER + "a,0,60,3g.40gb,0", "count is '0'"),
        (HEADER + "a,0,60,3g.40g,1", "line 2: .*'3g.40g'; did you mean 3g.40gb"),
        (PLAIN + "c,0,6", "line 4: no value for profile"),
        (PLAIN + "\na,0,60,3g.40gb,1", "line 5: the name 'a' is also on line 2"),
        (HEADER + 'a,0,60,3g.40gb,"1\nb,0,60,3g.40gb,1', "line 2: .*quotation mark"),
        ((HEADER + "caf\xe9,0,60,3g.40gb,1").encode("cp1252"), "save the file as CSV UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_line_value_and_fix(text, complaint):
    with pytest.raises(TraceError, match=complaint):
        parsed(text)


@pytest.mark.parametrize(
    ("limit", "complaint"), [("MAX_PODS", "than 1 pods"), ("MAX_BYTES", "MiB")]
)
def test_a_trace_beyond_the_limits_is_refused(monkeypatch, limit, complaint):
    monkeypatch.setattr(traces, limit, 1)

    with pytest.raises(TraceError, match=complaint):
        parsed(PLAIN)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(
    st.integers(0, len(PLAIN)),
    st.integers(0, 3),
    st.text("019.,;e+-' \"\t\r\n\0\u0663", max_size=6),
)
def test_a_damaged_trace_is_read_or_refused_and_never_crashes(at, cut, damage):
    try:
        jobs = parsed(PLAIN[:at] + damage + PLAIN[at + cut :]).jobs
    except TraceError:
        return
    assert parsed(format_trace(jobs)).jobs == jobs
