import gzip
import json
import tracemalloc
from itertools import chain, repeat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reservoir.model.json_records import Malformed, Record, line_number, split_array, split_lines
from reservoir.model.json_text import problem_with
from reservoir.model.record_stream import read_records

AWKWARD_TEXT = st.text('"\\[]{},: \n\u2028é', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | AWKWARD_TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(AWKWARD_TEXT, inner, max_size=3),
    max_leaves=6,
)


def cut(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def records(data, format="auto", max_bytes=10_000):
    """The same, wherever the chunks end."""
    whole, *others = (
        list(chain.from_iterable(read_records(cut(data, size), format, max_bytes)))
        for size in (len(data) or 1, 1, 2, 3, 7)
    )
    assert all(other == whole for other in others)
    return whole


def bodies(data, format="auto"):
    return [record.body for record in records(data, format)]


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.lists(VALUES, max_size=4), st.sampled_from([None, 1]))
def test_an_array_gives_back_each_elements_own_bytes(values, indent):
    elements = [json.dumps(value, indent=indent, ensure_ascii=False).encode() for value in values]
    data = b" [ " + b" ,\n".join(elements) + b"]\n"
    assert bodies(data) == split_array(data, 4) == elements


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([b"", b"\xef\xbb\xbf"]),
    st.lists(st.sampled_from([b"", b" \t", b"1", b' {"a": "\xc3\xa9"} ', b"[2]"]), max_size=5),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
)
def test_a_stream_and_a_whole_text_give_the_same_lines(bom, lines, line_end):
    data = bom + line_end.join(lines)
    expected = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    whole = [(line_number(data, index), body) for index, body in enumerate(split_lines(data, 5))]
    assert records(data, "lines") == expected
    assert whole == expected


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.text('[]{},"\\1: ', max_size=9))
def test_an_array_passes_only_if_a_json_parser_agrees(rest):
    data = b"[" + rest.encode()
    try:
        expected = json.loads(data)
    except ValueError:
        expected = None
    try:
        found = bodies(data, "array")
    except Malformed:
        assert expected is None
    else:
        sound = not any(map(problem_with, found))
        assert ([json.loads(body) for body in found] if sound else None) == expected


def test_a_bom_crlf_blank_lines_and_no_final_newline_leave_no_stray_byte():
    data = b'\xef\xbb\xbf{"a": 1}\r\n\r\n  {"b":  1.10}\t\r\n"\xe2\x80\xa8"'
    assert records(data) == [(1, b'{"a": 1}'), (3, b'{"b":  1.10}'), (4, b'"\xe2\x80\xa8"')]


def test_an_element_is_placed_by_the_line_that_it_starts_on():
    data = b'\xef\xbb\xbf\r\n[\r\n {\r\n "a": 1},\r\n\r\n 2\r\n]'
    assert records(data) == [(3, b'{\r\n "a": 1}'), (6, b"2")]


@pytest.mark.parametrize("data", [b"", b"\n \n", b"\xef\xbb\xbf", b"[]", b" [\n] "])
def test_an_empty_input_has_no_records(data):
    assert records(data) == []


def test_lines_that_are_arrays_are_not_taken_for_one_array():
    assert bodies(b"[1, 2]\n[3]\n") == [b"[1, 2]", b"[3]"]
    assert bodies(b"[1, 2]\n") == [b"1", b"2"]
    assert bodies(b"[1, 2]\n", "lines") == [b"[1, 2]"]


@pytest.mark.parametrize("data", [b'"123"   \r\n"1234"\n7', b'["123"  ,\n"1234",\n7]'])
def test_a_record_at_the_limit_is_kept_and_one_byte_more_is_dropped(data):
    assert records(data, max_bytes=5) == [(1, b'"123"'), (2, None), (3, b"7")]


@pytest.mark.parametrize("start", [b'"', b'["'])
def test_an_endless_record_is_reported_without_waiting_for_its_end(start):
    chunks = chain([start], repeat(b"x" * 65536))
    assert next(chain.from_iterable(read_records(chunks, "auto", 1000))) == Record(1, None)


@pytest.mark.parametrize("start, separator, end", [(b"", b"\n", b"1"), (b"[", b",", b"1]")])
def test_memory_does_not_grow_with_the_input(start, separator, end):
    chunks = chain([start], repeat(b'"%s"%s' % (b"x" * 50_000, separator), 600), [end])
    tracemalloc.start()
    try:
        count = sum(map(len, read_records(chunks, "auto", 100_000)))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 601
    assert peak_bytes < 6_000_000


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"[1,\n2", "ends on line 2, before the array is closed"),
        (b"[1,,2]", "stray comma"),
        (b"[1,\n]", "stray comma by line 2"),
        (b"[1] [2]", "more follows the end of the array"),
        pytest.param(gzip.compress(b"1", mtime=0), "is gzip", id="gzip"),
        ('{"a": 1}'.encode("utf-16"), "UTF-16"),
        ('{"a": 1}'.encode("utf-16-be"), "UTF-16"),
    ],
)
def test_a_broken_input_names_the_cause(data, cause):
    with pytest.raises(Malformed, match=cause):
        records(data)


@pytest.mark.parametrize(
    "body, cause",
    [
        (b'{"a":1}{"b":2}', "trailing characters"),
        (b"NaN", "not one JSON value"),
        (b'"caf\xe9"', "not UTF-8"),
        pytest.param(b"[" * 1_000_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_record_names_the_cause(body, cause):
    assert cause in problem_with(body)


def test_a_carriage_return_ends_lines_only_if_it_ends_the_first():
    assert records(b'\r{"a": 1}\r\r2\r') == [(2, b'{"a": 1}'), (4, b"2")]
    assert records(b'{"a":\r1}\r\n2\r\r\n3') == [(1, b'{"a":\r1}'), (2, b"2"), (3, b"3")]
