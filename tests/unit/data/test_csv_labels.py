import pytest
from PIL import Image

from edgeadapt.data.class_mapping import match_classes
from edgeadapt.data.labels.reading import read_label_set, read_training_sets
from edgeadapt_runtime import EdgeAdaptError
from support.datasets import write_class_directories
from support.label_files import write_text

EXPECTED = {"café": ["a.jpg", "c d.jpg"], "dog": ["b.jpg"]}
PLAIN = "file,label\na.jpg,café\nb.jpg,dog\nc d.jpg,café\n"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("a.jpg", "b.jpg", "c d.jpg"):
        Image.new("RGB", (8, 8)).save(tmp_path / "images" / name)
    return tmp_path


def list_names(label_set):
    return {
        label: [sample.path.name for sample in samples]
        for label, samples in label_set.classes.items()
    }


def read_text(root, text, encoding="utf-8"):
    return read_label_set(write_text(root / "labels.csv", text, encoding), "support")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (PLAIN, "utf-8-sig"),
        (PLAIN.replace(",", ";").replace("\n", "\r\n"), "cp1252"),
        (PLAIN.replace(",", "\t"), "utf-16"),
        ("sep=;\nShots of gate 3;\n;\n" + PLAIN.replace(",", ";") + ";\n", "utf-8"),
    ],
)
def test_csv_accepts_spreadsheet_encodings_and_separators(text, encoding, root):
    assert list_names(read_text(root, text, encoding)) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg,café\nb.jpg,dog\nc d.jpg,café",
        "Klasse;Datei\ncafé;a.jpg\ndog;b.jpg\ncafé;c d.jpg",
        ",Image Name,Note,Class Name\n0,c d.jpg,x,café\n1,b.jpg,, dog \n2,A.JPG,,café",
        "file,café,dog,Remarks\na.jpg,1.0,,x\nb.jpg,FALSE,TRUE,y\nc d.jpg,1E0,0,z",
        "id,label\na,café\nb,dog\nc d,café",
        "filename, café, dog, Unlabeled\na.jpg, 1, 0, 0\nb.jpg, 0, 1, 0\nc d.jpg, 1, 0, 0",
        "file,label\nimages\\a.jpg,café\n./images/b.jpg,dog\n{root}/images/c d.jpg,café",
        "file,label\nC:\\x\\images\\a.jpg,café\n/old/images/b.jpg,dog\ns3://x/images/c%20d.jpg,café",
        "choice,id,image\ncafé,1,/data/upload/3/0a1b2c3d-a.jpg\ndog,2,/data/upload/3/99ffee00-b.jpg"
        "\ncafé,3,/data/local-files/?d=shots/c%20d.jpg",
        PLAIN + "a.jpg,Café\nfile,label\n",
    ],
)
def test_csv_accepts_headers_and_paths_of_other_tools(text, root):
    assert list_names(read_text(root, text.format(root=root))) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "\nabsent.jpg,dog", r"row 6: the image 'absent.jpg' does not exist"),
        (PLAIN + "b.jpg,café", r"row 5: .*b.jpg is labelled 'café', but also 'dog' in row 3"),
        (PLAIN.replace("c d.jpg,café", "c d.jpg,dog;café"), r"row 4: c d.jpg has several labels"),
        ("file,cat,dog\na.jpg,1,0\nb.jpg,1,1", r"row 3: b.jpg has several labels \(cat, dog\)"),
        ('image,choice\na.jpg,"{""choices"": [""x"", ""y""]}"', r"row 2: .* labels \(x, y\)"),
        (PLAIN + "b.jpg,dog,cat", "row 5: it has 3 cells"),
        (PLAIN + ",dog", "row 5: it has a label, but no image"),
        (PLAIN.replace("dog", '"dog'), "row 3: the label has several lines"),
        ("file,weather,camera\na.jpg,rain,gate", "no label column .found: file, weather, camera"),
        ("file,cat,dog\na.jpg,1,0\nb.jpg,0,1\nc.jpg,0,2", "row 4: .* 'dog' must be 0 or 1"),
        ("file,label,split\na.jpg,x,train\nb.jpg,x,tarin", "row 3: the split must be"),
        ("file,label,label\na.jpg,x,y", "two 'label' columns"),
        ("file,label\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_csv_errors_name_the_row(text, message, root):
    with pytest.raises(EdgeAdaptError, match=message):
        read_text(root, text)


def test_csv_reports_rows_without_a_label(root):
    label_set = read_text(root, PLAIN + "absent.jpg,\n")
    assert list_names(label_set) == EXPECTED
    assert label_set.notes == [
        f"Left out rows without a label: 1 (first: {root / 'labels.csv'}, row 5)."
    ]


def test_csv_split_column_gives_support_and_validation(root):
    text = "file,label,split\na.jpg,x,Train\nb.jpg,x,valid\nc d.jpg,x,test\n"
    path = write_text(root / "labels.csv", text)
    support, validation = read_training_sets(path, None)
    assert (list_names(support), list_names(validation)) == ({"x": ["a.jpg"]}, {"x": ["b.jpg"]})
    assert list_names(read_label_set(path, "data")) == {"x": ["c d.jpg"]}


def test_missing_image_is_not_replaced_by_a_namesake(root):
    (root / "backup").mkdir()
    (root / "images" / "b.jpg").rename(root / "backup" / "b.jpg")
    with pytest.raises(EdgeAdaptError, match=r"row 3: the image 'b\.jpg' does not exist"):
        read_text(root, PLAIN)


def test_name_in_two_directories_is_ambiguous(root):
    (root / "images").rename(root / "monday")
    write_text(root / "tuesday" / "b.jpg", "")
    with pytest.raises(EdgeAdaptError, match=r"row 3: .* could be .*monday.* or .*tuesday"):
        read_text(root, PLAIN)


def test_directory_is_read_by_its_csv_unless_it_has_class_directories(root):
    write_text(root / "labels.csv", PLAIN)
    assert list_names(read_label_set(root, "support")) == EXPECTED
    (root / "images").rename(root / "monday")
    assert list_names(read_label_set(root, "support")) == EXPECTED
    (root / "monday").rename(root / "dog")
    assert list_names(read_label_set(root, "support")) == {"dog": ["a.jpg", "b.jpg", "c d.jpg"]}


@pytest.mark.parametrize(
    ("label", "encoding"), [("кошка", "cp1251"), ("不良品", "cp932"), ("缺陷", "gbk")]
)
def test_csv_in_another_code_page_is_not_misread(label, encoding, root):
    with pytest.raises(EdgeAdaptError, match="Save it as UTF-8"):
        read_text(root, f"file,label\na.jpg,{label}", encoding)


def test_invalid_csv_does_not_turn_other_directories_into_classes(root):
    write_text(root / "labels.csv", PLAIN + "absent.jpg,dog")
    (root / "images").rename(root / "monday")
    with pytest.raises(EdgeAdaptError, match="row 5"):
        read_label_set(root, "support")
    (root / "monday").rename(root / "dog")
    assert list(read_label_set(root, "support").classes) == ["dog"]


def test_csv_files_name_the_splits_of_image_directories(root):
    (root / "images").rename(root / "train")
    write_text(root / "test" / "a.jpg", "")
    write_text(root / "train.csv", PLAIN)
    write_text(root / "sample_submission.csv", "file,label\na.jpg,dog")
    label_set = read_label_set(root, "support")
    assert (list_names(label_set), label_set.root) == (EXPECTED, root / "train")


@pytest.mark.parametrize(
    ("name", "header", "expected"),
    [
        ("metadata.csv", "camera", ["a", "b"]),
        ("metadata.csv", "label", ["north", "south"]),
        ("labels.csv", "camera", ["north", "south"]),
    ],
)
def test_csv_beside_class_directories_is_read_only_if_it_states_labels(
    name, header, expected, tmp_path
):
    write_class_directories(tmp_path, {"a": 2, "b": 1})
    rows = "a/000.png,north\na/001.png,south\nb/000.png,south\n"
    (tmp_path / name).write_text(f"file,{header}\n{rows}")
    label_set = read_label_set(tmp_path, "support")
    assert list(label_set.classes) == expected
    assert str(tmp_path / name) in label_set.notes[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("index.csv", "file,label\na/000.png,0\na/001.png,0\nb/000.png,1"),
        ("val_predictions.csv", "file,label\na/000.png,0\na/001.png,1\nb/000.png,1"),
        ("labels.csv", "file,label\nold/x.png,car\nold/y.png,van"),
        ("old.xml", "<annotation/>"),
    ],
)
def test_index_or_stale_labels_do_not_replace_class_directories(name, text, tmp_path):
    write_class_directories(tmp_path, {"a": 2, "b": 1})
    write_text(tmp_path / name, text)
    expected = {"a": ["000.png", "001.png"], "b": ["000.png"]}
    assert list_names(read_label_set(tmp_path, "support")) == expected


def test_labels_with_wrong_paths_do_not_turn_directories_into_classes(tmp_path):
    write_class_directories(tmp_path, {"monday": 1, "tuesday": 1})
    write_text(tmp_path / "labels.csv", "file,label\nrenamed\\000.png,car")
    with pytest.raises(EdgeAdaptError, match=r"row 2: .* does not exist"):
        read_label_set(tmp_path, "support")


def test_unlabeled_test_csv_is_an_error_only_when_used(root):
    write_text(root / "train.csv", PLAIN)
    write_text(root / "test.csv", "id\nx\ny")
    assert list_names(read_training_sets(root, None)[0]) == EXPECTED
    with pytest.raises(EdgeAdaptError, match=r"test\.csv has no rows with an image and a label"):
        read_label_set(root, "data")


@pytest.mark.parametrize(
    ("header", "cells"),
    [("bbox", '"[1, 1, 4, 4]"'), ("x_center,y_center,w,h", "4,4,2,2"), ("xmin,ymin,xmax", "1,1,4")],
)
def test_unsupported_box_columns_do_not_label_whole_images(header, cells, root):
    with pytest.raises(EdgeAdaptError, match="no supported box layout"):
        read_text(root, f"file,label,{header}\na.jpg,dog,{cells}")


@pytest.mark.parametrize(
    ("header", "cells"), [("xtl,ytl,xbr,ybr", "1,2,4,6"), ("left,top,width,height", "1,2,3,4")]
)
def test_csv_reads_other_box_headers(header, cells, root):
    (sample,) = read_text(root, f"file,label,{header}\na.jpg,dog,{cells}").samples
    assert sample.box[:4] == (1, 2, 4, 6)


@pytest.mark.parametrize(
    ("label", "code_page"), [("kočka", 1250), ("człowiek", 1250), ("kuş", 1254), ("ėdalas", 1257)]
)
def test_class_name_in_a_similar_code_page_is_reported(label, code_page, root):
    label_set = read_text(root, f"file,label\na.jpg,{label}", f"cp{code_page}")
    assert "read as Windows-1252" in label_set.notes[0]
    with pytest.raises(EdgeAdaptError, match=f"class '{label}' in Windows-{code_page}"):
        match_classes(label_set, [label, "dog"])
    assert not read_text(root, f"file,label\na.jpg,{label}").notes


def test_file_name_in_a_similar_code_page_is_reported(root):
    (root / "images" / "a.jpg").rename(root / "images" / "kočka.jpg")
    with pytest.raises(EdgeAdaptError, match=r"does not exist.* save the file as UTF-8"):
        read_text(root, "file,label\nkočka.jpg,cat", "cp1250")


@pytest.mark.parametrize(
    ("label", "expected"), [("1 cat", "cat"), ("02_cat", "cat"), ("cat", "1. cat")]
)
def test_index_prefix_does_not_make_a_new_class(label, expected, tmp_path):
    label_set = read_label_set(write_class_directories(tmp_path, {label: 1}), "support")
    with pytest.raises(EdgeAdaptError, match=f"Did you mean '{expected}'"):
        match_classes(label_set, [expected, "dog"])
