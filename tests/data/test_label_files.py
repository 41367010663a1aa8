"""A CSV of labels, as people and spreadsheets save it, gives the data of class folders or a message
with the cause.
"""

import shutil

import pytest

from tests.data.support import NAMES, X, Y, flat, load, read, refused


@pytest.fixture
def rows(tmp_path):
    return flat(tmp_path / "images")


def write(
    folder, rows, line="{},{}", head="image,label", end="\n", encoding="utf-8", name="labels.csv"
):
    lines = [head] * bool(head) + [
        line.format(*row, stem=row[0][:3], index=i) for i, row in enumerate(rows)
    ]
    (folder / name).write_bytes((end.join(lines) + end).encode(encoding))
    return name


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"head": ""},
        {"line": "{};{}", "head": "sep=;\r\nDatei;Klasse", "end": "\r\n", "encoding": "utf-8-sig"},
        {"line": "{}\t{}", "head": "FILE NAME\tLABEL", "encoding": "utf-16"},
        {"line": "{} {}", "head": "", "end": "\r"},
        {"line": '"{1}", "{0}" ,,', "head": '"Class","Image",,'},
        {
            "line": "{},{}\n,\n",
            "head": "My digits, first batch\n,\nExported on 1 May,\n\nimage,label",
        },
        {"line": "{stem}|{1}", "head": "# ids\nid|species"},
        {"line": "{index},{0},{1},ann", "head": ",path,label,checked by"},
        {"line": "{index},{0},{1}", "head": ",picture,digit"},
        {"line": r"C:\work\images\{},{}"},
        {"line": "./IMAGES/{stem}.PNG,{1}"},
        {"line": "{index},{0},{1}", "head": ",0,1"},
        {"line": "{index},{0},{1}", "head": "id,Datei,label"},
        {"line": "{0},{1},{1}", "head": "image,class,class_name"},
        {"line": "{0},{1},I", "head": "image,label,stage"},
    ],
    ids=str,
)
def test_a_table_gives_the_data_of_class_folders(tmp_path, rows, clean, form):
    assert load(tmp_path, labels=write(tmp_path, rows[::-1], **form)).info == clean()


def test_the_table_may_lie_elsewhere_and_repeat_itself(tmp_path, rows, clean, capsys):
    write(tmp_path, [*rows, ("image", "label"), rows[0]])
    assert load(tmp_path / "images", labels=tmp_path / "labels.csv").info == clean()
    assert (
        "Leaving out line 33 of labels.csv: the same as an earlier row" in capsys.readouterr().err
    )


def test_numbers_as_labels_are_not_taken_for_file_names(tmp_path, rows):
    for name, _ in rows:
        (tmp_path / "images" / name).rename(tmp_path / f"images/{int(name[:3])}.png")
    write(
        tmp_path,
        [
            (format(number % 3, ("d", ".1f", ".3e", "d")[number % 4]), number)
            for number in range(30)
        ],
        head="",
    )
    dataset = load(tmp_path, labels="labels.csv")
    images, labels = dataset.splits["train"]
    assert dataset.info.classes == ("0", "1", "2")
    assert labels.tolist() == [Y[(image[..., 0] == X).all((1, 2)).argmax()] for image in images]


@pytest.mark.parametrize(
    ("head", "train", "test"),
    [("split", "Train", "TEST"), ("fold", "training", "held-out"), ("is_test", "False", "True")],
)
def test_a_column_gives_the_splits(tmp_path, rows, clean, head, train, test):
    both = [(*row, train) for row in rows] + [(*row, test) for row in flat(tmp_path / "images", 10)]
    assert load(
        tmp_path, labels=write(tmp_path, both, "{},{},{}", f"image,label,{head}")
    ).info == clean("train", "test")


def test_folders_or_tables_give_the_splits(tmp_path, clean):
    train, test = flat(tmp_path / "train_images"), flat(tmp_path / "test_images", 10)
    assert load(tmp_path, labels=write(tmp_path, train + test)).info == clean("train", "test")
    refused(
        tmp_path, "test_images/030.png", "no row", labels=write(tmp_path, train, name="train.csv")
    )
    assert load(tmp_path, labels="labels.csv", exclude="test_images").info == clean()
    shutil.copytree(tmp_path / "test_images", tmp_path / "train_images", dirs_exist_ok=True)
    (tmp_path / "train_images").rename(tmp_path / "all")
    write(tmp_path, test, name="test.csv")
    assert load(tmp_path, labels="train.csv,test.csv", exclude="test_images").info == clean(
        "train", "test"
    )


@pytest.mark.parametrize(
    ("change", "form", "parts"),
    [
        (
            lambda r: [("gone.png", "one"), *r, ("lost.png", "two")],
            {},
            ["line 2", "gone.png", "line 33", "lost.png"],
        ),
        (lambda r: r[2:], {}, ["no row", "000.png", "001.png"]),
        (lambda r: [*r, ("000.png", "two")], {}, ["two labels", "line 2", "line 32"]),
        (lambda r: [("000.png", ""), *r[1:]], {}, ["no label on line 2"]),
        (lambda r: [("000.png", "N/A"), *r[1:]], {}, ["no label on line 2"]),
        (lambda r: [("000.png", "#REF!"), *r[1:]], {}, ["no label on line 2"]),
        (lambda r: [("000.png", "Zero"), *r[1:]], {}, ["letter case", "'Zero' (line 2"]),
        (lambda r: [("000.png", "zero, maybe"), *r[1:]], {}, ["Line(s) 2 ", "quotation marks"]),
        (lambda r: [("000.png", '"zero'), *r[1:]], {}, ["quotation mark"]),
        (lambda r: [*r[:-1], ("029.png", "café")], {"encoding": "cp1252"}, ["Line 31", "UTF-8"]),
        (list, {"line": "{0},{1},{1}", "head": "image,a,b"}, ["a, b", "`label`"]),
        (list, {"line": "{}:{}"}, ["separator"]),
        (list, {"line": "{},{index}.5"}, ["measurements"]),
        (
            list,
            {"line": "{},{},{index}", "head": "image,label,split"},
            ["train, val or test", "line 2"],
        ),
        (
            list,
            {"line": "{0},{index},7,{1}", "head": "file,X,Y,species"},
            ["X, Y, species", "data.label_column"],
        ),
        (
            list,
            {"line": "{0},{1},{index}", "head": "file,species,time"},
            ["species, time", "data.label_column"],
        ),
        (
            list,
            {"line": "{0},{1},{index}", "head": "file,class,target"},
            ["class, target", "data.label_column"],
        ),
        (
            list,
            {"line": "{index},/up/5f1c-{0},{1}", "head": "id,image,label"},
            ["5f1c-000.png", "data.file_column"],
        ),
        (
            list,
            {"line": "{index},{stem},{1}", "head": "a,b,label"},
            ["do not say", "data.file_column"],
        ),
        (lambda r: [("000.png", "zero|one"), *r[1:]], {}, ["several labels", "line 2"]),
        (lambda r: [("000.png", '"zero, one"'), *r[1:]], {}, ["several labels", "line 2"]),
        (lambda r: [("000.png", "zero one"), *r[1:]], {}, ["several labels", "line 2"]),
        (lambda r: [("000.png", "\"['a', 'b']\""), *r[1:]], {}, ["several labels", "line 2"]),
        (list, {"line": "{0},1,1", "head": "image,cat,dog"}, ["several labels", "cat|dog"]),
        (list, {"line": "{0},0,0", "head": "image,cat,dog"}, ["no label on line 2"]),
        (list, {"name": "labels.xlsx"}, ["spreadsheet", "CSV"]),
    ],
)
def test_what_is_wrong_with_a_table_is_named(tmp_path, rows, change, form, parts):
    refused(tmp_path, *parts, labels=write(tmp_path, change(rows), **form))


@pytest.mark.parametrize("point", ".,")
def test_a_label_that_could_be_one_or_a_thousand_is_refused(tmp_path, rows, point):
    def numbered(*labels):
        some = [(file, labels[NAMES.index(name)].replace(".", point)) for file, name in rows]
        return write(tmp_path, some, "{};{}", "image;label")

    refused(tmp_path, "line 3", "thousands", labels=numbered("1", "1.000", "500"))
    assert read(tmp_path, labels=numbered("0.000", "1.000", "2.000"))[0] == ("0", "1", "2")


def test_a_label_that_occurs_once_is_pointed_out(tmp_path, rows, capsys):
    load(tmp_path, labels=write(tmp_path, [("000.png", "zer0"), *rows[1:]]))
    assert "may be misspelt: 'zer0' (line 2 of labels.csv)" in capsys.readouterr().err


def test_a_name_that_fits_two_files_is_refused(tmp_path, rows):
    flat(tmp_path / "copies")
    refused(
        tmp_path, "several files", "copies/000.png, images/000.png", labels=write(tmp_path, rows)
    )
    refused(tmp_path, "no such file", labels="absent.csv")


@pytest.mark.parametrize(
    ("head", "line", "fields"),
    [
        (",photo,label", "{index},{0},{1}", {}),
        ("Unnamed: 0,Nummer,label", "{index},{0},{1}", {}),
        ("id,label", "{0}.0,{1}", {}),
        ("id,image_id,label", "{index},{0},{1}", {}),
        ("a,b,X,Y,kind", "{index},{0},1,2,{1}", {"file_column": "b", "label_column": "Kind"}),
        ("", "{index},{0},{1},x", {"file_column": "2", "label_column": "3"}),
    ],
)
def test_row_numbers_are_not_taken_for_file_names(tmp_path, rows, clean, head, line, fields):
    numbers = [(str(int(name[:3])), label) for name, label in reversed(rows)]
    assert load(tmp_path, labels=write(tmp_path, numbers, line, head), **fields).info == clean()


def test_a_column_for_each_class(tmp_path, rows):
    one_hot = [
        (name, ",".join(str(float(label == other)) for other in NAMES)) for name, label in rows
    ]
    expected = read(tmp_path, labels=write(tmp_path, rows))[1]
    for last in ("two", "train"):
        classes, table = read(
            tmp_path, labels=write(tmp_path, one_hot, head=f"image,zero,one,{last}")
        )
        assert (classes, table.labels.tolist()) == (("one", last, "zero"), expected.labels.tolist())
        assert (table.images == expected.images).all()


def test_a_third_value_among_the_splits_is_named(tmp_path, rows):
    staged = [(*row, ("train", "test", "extra")[index // 10]) for index, row in enumerate(rows)]
    labels = write(tmp_path, staged, "{},{},{}", "file,label,stage")
    refused(tmp_path, "'extra' on line 22", "data.exclude=stage", labels=labels)
    for fields in ({"exclude": "stage"}, {"earlier_release": True}):
        assert set(read(tmp_path, labels=labels, **fields)[1].splits) == {"train"}


def test_a_test_table_is_never_trained_on(tmp_path, rows, clean):
    write(tmp_path, rows, "{},{},no", "image,label,is_valid", name="train.csv")
    write(
        tmp_path,
        test := flat(tmp_path / "images", 10),
        "{},{},no",
        "image,label,is_valid",
        name="test.csv",
    )
    assert load(tmp_path, labels="train.csv,test.csv").info == clean("train", "test")
    write(tmp_path, test, "{},{},train", "image,label,split", name="test.csv")
    refused(tmp_path, "named as the test set", labels="train.csv,test.csv")


def test_an_earlier_run_keeps_the_columns_that_it_had(tmp_path, rows):
    write(
        tmp_path,
        rows,
        "{stem},http://example.org/{index}.jpg,{1},t{index}",
        "id,image,species,time",
    )
    refused(tmp_path, "data.file_column", labels="labels.csv")
    assert read(tmp_path, labels="labels.csv", earlier_release=True)[0] == ("one", "two", "zero")


def test_groups_come_from_a_column_or_from_the_paths(tmp_path, rows):
    patients = [(*row, f"p{row[0][1]}") for row in rows]
    labels = write(tmp_path, patients, "{},{},{}", "image,kind,patient")
    expected = [str((3 * turn + label) // 10) for turn in range(10) for label in (1, 2, 0)]
    assert read(tmp_path, labels=labels, groups="patient")[1].groups.tolist() == [
        f"p{number}" for number in expected
    ]
    assert (
        read(tmp_path, labels=labels, label_column="kind", groups=r"s/0(\d)")[1].groups.tolist()
        == expected
    )
    refused(tmp_path, "data.groups=lesion", "kind, patient", labels=labels, groups="lesion")
    write(tmp_path, [(*rows[0], ""), *patients[1:]], "{},{},{}", "image,kind,patient")
    refused(tmp_path, "no group", "000.png", labels=labels, groups="patient")


def test_a_list_of_files_takes_no_subfolder_for_a_class(tmp_path):
    names = [
        f"{kind}/day{day}/{name}"
        for kind in "ab"
        for day in (1, 2)
        for name, _ in flat(tmp_path / f"{kind}/day{day}")
    ]
    (tmp_path / "list.txt").write_text("\n".join(names))
    refused(tmp_path, "list.txt has no labels", labels="list.txt")
