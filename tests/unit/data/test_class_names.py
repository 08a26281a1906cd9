"""Parsing class lists in the forms that editors and spreadsheets save."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeadapt import EdgeAdaptError
from edgeadapt.data.class_names import format_class_names, read_class_names


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfred, big\r\ncaf\xc3\xa9\r\n\r\n",
        b'"red, big"\r\ncaf\xc3\xa9\r\n',
        b'"red, big",\r\ncaf\xc3\xa9,\r\n,\r\n',
        b"red, big;\r\ncaf\xc3\xa9;\r\n;\r\n",
        b"red, big\t\rcafe\xcc\x81 \r",
        b'"red, big",caf\xc3\xa9,,',
        b"red, big\tcaf\xc3\xa9",
        b"red, big;caf\xc3\xa9",
        b'[\n "red, big",\n "caf\\u00e9"\n]',
    ],
)
def test_read_class_names_parses_text_csv_and_json(content, tmp_path):
    (tmp_path / "classes.txt").write_bytes(content)
    assert read_class_names(tmp_path / "classes.txt") == ["red, big", "café"]


@pytest.mark.parametrize("content", [b"0,red\n1,blue\n", b"0 red\n1 blue\n", b"1;blue\n0;red"])
def test_read_class_names_orders_numbered_lines_by_index(content, tmp_path):
    (tmp_path / "classes.txt").write_bytes(content)
    assert read_class_names(tmp_path / "classes.txt") == ["red", "blue"]


def test_read_class_names_rejects_multiple_columns(tmp_path):
    (tmp_path / "classes.csv").write_text("red,checked\nblue,new\n")
    with pytest.raises(EdgeAdaptError, match="several columns"):
        read_class_names(tmp_path / "classes.csv")


@given(st.one_of(st.binary(), st.text('ab01,;"[]{}\n\r\t \0').map(str.encode)))
def test_read_class_names_returns_clean_names_or_user_error(tmp_path_factory, content):
    path = tmp_path_factory.mktemp("list") / "classes.txt"
    path.write_bytes(content)
    try:
        names = read_class_names(path)
    except EdgeAdaptError as error:
        assert "classes" in str(error)
    else:
        assert names
        assert all(name and name == name.strip() and "\0" not in name for name in names)


@pytest.mark.parametrize("names", [["bolt"], ["bolt, long"], ['"a"', "b,", "c\nd"]])
def test_format_class_names_round_trips(names):
    assert read_class_names(format_class_names(names)) == names


@pytest.mark.parametrize(
    "text",
    [
        "1 red\n2 dark blue\n",
        "1. red\n2. dark blue\n",
        "0: red\n1: dark blue\n",
        "0 - red\n1 - dark blue\n",
        "id,name\n2,dark blue\n1,red\n",
        '"id","name"\n"0","red"\n"1","dark blue"\n',
        "sep=;\nGate camera\n0;red\n1;dark blue\n",
        "id,color,name\n0,f00,red\n1,008,dark blue\n",
        "dark blue\t1\nred\t0\n",
        "n01440764 red\nn01443537 dark blue\n",
        "1 n01440764 red\n2 n01443537 dark blue\n",
        "n01443537 2 dark blue\nn01440764 1 red\n",
        "'red',\n'dark blue',\n",
        "['red', 'dark blue']",
        "CLASSES = (\n    'red',  # First.\n    'dark blue',\n)\n",
        "{0: 'red',\n 1: 'dark blue'}",
        '{"2": "dark blue", "1": "red"}',
        '{"dark blue": 1, "red": 0}',
        '{"dark blue": "1", "red": "0"}',
        '{"0": ["n01440764", "red"], "1": ["n01443537", "dark blue"]}',
        '{"model_type": "vit", "id2label": {"0": "red", "1": "dark blue"}}',
    ],
)
def test_read_class_names_parses_indices_synsets_and_literals(text, tmp_path):
    (tmp_path / "classes.txt").write_text(text)
    assert read_class_names(tmp_path / "classes.txt") == ["red", "dark blue"]


@pytest.mark.parametrize(
    "names",
    [
        ["0 stars", "1 stars"],
        ["1 star", "2 stars", "3 stars"],
        ["0,5 kg", "1,5 kg"],
        ["10 km", "20 miles"],
        ["1:1", "4:3", "16:9"],
        ["1", "0"],
        ["1-2 people", "2-3 cars"],
        ["[unknown]", "red"],
    ],
)
def test_read_class_names_keeps_numbers_that_are_part_of_names(names, tmp_path):
    (tmp_path / "classes.txt").write_text("\n".join(names))
    assert read_class_names(tmp_path / "classes.txt") == names


@pytest.mark.parametrize("separator", [",", " "])
def test_read_class_names_adds_suffix_to_repeated_name_in_file(separator, tmp_path):
    rows = enumerate(["busy", "crane", "free", "Crane"])
    (tmp_path / "classes.txt").write_text("".join(f"{i}{separator}{name}\n" for i, name in rows))
    assert read_class_names(tmp_path / "classes.txt") == ["busy", "crane", "free", "Crane (2)"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,red\n2,blue\n", "none with index 1"),
        ('{"0": "red", "2": "blue"}', "none with index 1"),
        ("0,red\n1,blue\nn/a,green\n", "lacks an index"),
        ("['red', 'blue'", "not a valid JSON or Python"),
        ('[{"id": 0, "name": "red"}]', "not a list of names"),
    ],
)
def test_read_class_names_explains_invalid_file(text, message, tmp_path):
    (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(EdgeAdaptError, match=message):
        read_class_names(tmp_path / "classes.txt")


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("classes.txt", "café\r\nno\r\n", "utf-16"),
        ("classes.csv", "name,id\nno,1\ncafé,0\n", "utf-8"),
        ("data.yaml", "train: images\nnames: [café, no]\n", "utf-8"),
        ("data.yaml", "names:\n  1: no\n  0: café\n", "utf-8"),
    ],
)
def test_class_files_of_other_tools_are_read(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read_class_names(tmp_path / name) == ["café", "no"]
