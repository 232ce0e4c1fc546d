import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tnsim import InputError
from tnsim.inputs.values import byte_count, duration, integer, number
from tnsim.inputs.yaml_text import parse_yaml


def test_scalars_stay_text():
    assert parse_yaml("[1e-3, 010, no, 12:00:00, ~, 'null']", "f") == ["1e-3", "010", "no", "12:00:00", None, "null"]


def test_aliases_and_merges():
    found = parse_yaml("a: &x {p: 1, q: 2}\nb: {q: 3, <<: *x}\nc: *x", "f")
    assert found == {"a": {"p": "1", "q": "2"}, "b": {"p": "1", "q": "3"}, "c": {"p": "1", "q": "2"}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows(encoding):
    assert parse_yaml("# J₁\r\nstart: Néel\r\n".encode(encoding), "f") == {"start": "Néel"}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
DEEP_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: 1\nb: 2\na: 3", "line 3: duplicate key 'a'"),
        ("a:\n  b: 1\n\tc: 2", "line 3"),
        ("a: [1, 2", "bracket"),
        ("a: &x [*x]", "alias"),
        ("a: !!python/object/apply:os.getcwd []", "tag"),
        ("a: 1\n---\nb: 2", "2 YAML documents"),
        ("é: 1".encode("latin-1"), "UTF-8"),
        (BOMB, "aliases expanded"),
        (DEEP_ALIASES, "nested"),
        ("[" * 100_000, "nest"),
    ],
    ids=range(10),
)
def test_refusals_name_the_cause(text, words):
    with pytest.raises(InputError, match=words):
        parse_yaml(text, "f")


@given(st.text("ab1:-[]{},&*<!?|>'\"#\t\n ", max_size=30))
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(InputError):
        assert isinstance(parse_yaml(text, "f"), str | list | dict)


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-3", 1e-3), ("−0.5", -0.5), ("1/4", 0.25), ("1 + 2i", 1 + 2j), ("-2j", -2j), ("1_000", 1000)],
)
def test_numbers(text, value):
    assert number(text) == value


@pytest.mark.parametrize("text", [".nan", "nan", "inf", "1e999", "0,5", "", "j", "1/0", True, [1]])
def test_not_numbers(text):
    with pytest.raises(InputError):
        number(text)


def test_units():
    assert [integer(text) for text in ("010", "4.0", "1e3")] == [10, 4, 1000]
    assert [byte_count(text) for text in ("8 GiB", "1.5GB", "512k", 4096)] == [2**33, 1_500_000_000, 2**19, 4096]
    assert [duration(text) for text in ("12:00:00", "1-00:00:30", "90 min", 2.5)] == [43200, 86430, 5400, 2.5]
    for read, text in ((integer, "2.5"), (byte_count, "8"), (duration, "12:00")):
        with pytest.raises(InputError):
            read(text)
