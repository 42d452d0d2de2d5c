from contextlib import closing

import pytest

from delta_perception.errors import InputError
from delta_tools.evaluation.label_table import LabelTable
from delta_tools.metrics.objects import GroundPoint

CANONICAL_CSV = "stamp_ns,class,x,y\n1700000000000000001,person,-1.5,2.125\n1700000000000000002,car,3,0.25\n"
EXPECTED = [
    (1700000000000000001, [GroundPoint("person", -1.5, 2.125)]),
    (1700000000000000002, [GroundPoint("car", 3, 0.25)]),
]
HEADER, FIRST_ROW, SECOND_ROW = CANONICAL_CSV.splitlines()
EQUIVALENT_CSVS = {
    "canonical": CANONICAL_CSV,
    "Excel's UTF-8": "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
    "CR line endings": CANONICAL_CSV.replace("\n", "\r"),
    "German": CANONICAL_CSV.replace(",", ";").replace(".", ","),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "separator line": "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
    "title and empty rows": f"Labels, run 3\n\n{HEADER},,\n{FIRST_ROW},,\n,,,,,\n# checked\n"
    f"{HEADER},,\n{SECOND_ROW}\n\n",
    "spaces and Unicode minus": CANONICAL_CSV.replace(",", " , ").replace("-", "\N{MINUS SIGN}"),
    "units and capitals": CANONICAL_CSV.replace(HEADER, "Stamp (ns),Class,X [m],Y [m]"),
    "other order": "y,note,x,class,stamp_ns\n.25,,+3,car,1700000000000000002\n"
    "2.125,a,-1.5,person,'1700000000000000001",
    "seconds": CANONICAL_CSV.replace("stamp_ns", "stamp_s").replace("1700000000", "1700000000."),
    "quoted commas": CANONICAL_CSV.replace("-1.5", '"-1,5"')
    .replace("2.125", '"2,125"')
    .replace("0.25", '"0,25"'),
}
INVALID_CSVS = {
    "no line that names the columns x and y": CANONICAL_CSV.replace(",y", ",y (mm)"),
    "no time column": CANONICAL_CSV.replace("stamp_ns", "when"),
    "no column named class": CANONICAL_CSV.replace("class", "object group"),
    "two columns named x": CANONICAL_CSV.replace(HEADER, f"{HEADER},x"),
    "no rows": HEADER,
    "line 2: stamp_ns is 1.7E.18: a spreadsheet has rounded": CANONICAL_CSV.replace(
        "1700000000000000001", "1.7E+18"
    ),
    "line 2: x is 'nan'": CANONICAL_CSV.replace("-1.5", "nan"),
    "line 3: stamp_ns is '#REF!'": CANONICAL_CSV.replace("1700000000000000002", "#REF!"),
    "line 3: y is empty": CANONICAL_CSV.replace("0.25", ""),
    "line 3: the class is empty": CANONICAL_CSV.replace("car", ""),
    "line 3: it has 5 values": CANONICAL_CSV.replace("0.25", "0,25"),
    "line 2: 2,125 may be a decimal or": CANONICAL_CSV.replace("2.125", '"2,125"'),
    "line 2: frame is '1,000'": 'frame,class,x,y\n"1,000",car,1,2',
    "line 3: .* Check its quotes": CANONICAL_CSV.replace("car", '"car'),
    "line 2: stamp_s is .* Check its unit": CANONICAL_CSV.replace("stamp_ns", "stamp_s"),
}


def read_csv_labels(tmp_path, text, encoding="utf-8"):
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    with closing(LabelTable(tmp_path / "labels.csv")) as table:
        return list(table.read_labels())


@pytest.mark.parametrize("variant", EQUIVALENT_CSVS)
def test_equivalent_csv_variants_give_same_labels(tmp_path, variant):
    assert read_csv_labels(tmp_path, EQUIVALENT_CSVS[variant]) == EXPECTED


@pytest.mark.parametrize("cause", INVALID_CSVS)
def test_invalid_csv_is_rejected_with_line_and_cause(tmp_path, cause):
    with pytest.raises(InputError, match=f"labels.csv.*{cause}"):
        read_csv_labels(tmp_path, INVALID_CSVS[cause])


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_non_utf8_encoding_is_rejected_with_hint(tmp_path, encoding):
    with pytest.raises(InputError, match="Save it as CSV UTF-8"):
        read_csv_labels(tmp_path, CANONICAL_CSV.replace("car", "Fußgänger"), encoding)


def test_row_with_only_time_is_empty_frame(tmp_path):
    assert read_csv_labels(tmp_path, "frame,class,x,y\n7,,,\n3.0,'=car,1,2\n") == [
        (3, [GroundPoint("=car", 1, 2)]),
        (7, []),
    ]


def make_trajectory_csv(stamps, *, ids, step_m):
    rows = [
        f"{stamp},{person_id if ids else ''},person,{index * step_m:.2f},{person_id}"
        for index, stamp in enumerate(stamps)
        for person_id in (1, 2)
    ]
    return "\n".join(["stamp_s,id,class,x,y", *rows])


@pytest.mark.parametrize(
    ("ids", "step_m", "evidence"),
    [(True, 3, "id 1 occurs twice at 1700000000"), (False, 0.1, "12 of the 12")],
)
def test_stamps_rounded_to_integer_seconds_are_rejected(tmp_path, ids, step_m, evidence):
    with pytest.raises(InputError, match=f"{evidence}.*a spreadsheet seems to have rounded"):
        read_csv_labels(
            tmp_path, make_trajectory_csv([1700000000] * 3 + [1700000001] * 3, ids=ids, step_m=step_m)
        )


@pytest.mark.parametrize(
    ("ids", "suffix", "warning_count"), [(True, "", 0), (False, ".0", 0), (False, "", 1)]
)
def test_labels_sampled_at_one_hertz_are_accepted(tmp_path, ids, suffix, warning_count):
    path = tmp_path / "labels.csv"
    path.write_text(
        make_trajectory_csv([f"170000000{second}{suffix}" for second in range(3)], ids=ids, step_m=0)
    )
    with closing(LabelTable(path)) as table:
        assert ([len(labels) for _, labels in table.read_labels()], len(table.warnings)) == (
            [2, 2, 2],
            warning_count,
        )
