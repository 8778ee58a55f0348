import re

import h5py
import nptdms
import numpy as np
import pandas as pd
import pytest
import scipy.io

import mptjax as mpt
from mptjax.io import text
from mptjax.io import text as text_module
from mptjax.io.recording import RecordingReader
from mptjax.rig.conventions import FileConventions
from tests.io.samples import CLEAN, NO_UNIT, RIG, TABLE, TIMES, VALUES, assert_is_the_recording, noting

HEAD, BODY = CLEAN.split("\n", 1)


def load(tmp_path, content, rig=RIG, **options):
    (tmp_path / "run.csv").write_bytes(content.encode())
    return mpt.load_recording(tmp_path / "run.csv", rig, **options)


def with_times(name, values):
    return TABLE.assign(t_s=values).rename(columns={"t_s": name}).to_csv(index=False)


def long_form(order):
    rows = [
        TABLE.iloc[:, [0, 1 + 3 * s, 2 + 3 * s, 3 + 3 * s]]
        .set_axis(["time", "Bx", "By", "Bz"], axis=1)
        .assign(Sensor=s + 1)
        for s in range(2)
    ]
    return pd.concat(rows).sort_values(order, kind="stable").to_csv(index=False)


SAVED = {
    "semicolons": TABLE.to_csv(index=False, sep=";", decimal=","),
    "tabs": TABLE.to_csv(index=False, sep="\t", decimal=","),
    "aligned": TABLE.to_string(index=False),
    "aligned, with crlf": TABLE.to_string(index=False).replace("\n", " \r\n") + "\r\n",
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": f"Run 7, bed A,,,,,,\nRate,4\n\n{CLEAN}",
    "comments": "# logger 2.1\n" + CLEAN.replace("\n1.0,", "\n# marker, 1, 2\n1.0,") + "# end\n",
    "numpy header": "# " + CLEAN.replace(",", " "),
    "empty rows": CLEAN.replace("\n1.0,", "\n\n,,,,,,\n1.0,") + "\n,,,,,,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators, no header": BODY.replace("\n", ",\n"),
    "index and extras": TABLE.assign(note="a, b", temperature=21.5).to_csv(),
    "a note of two lines": TABLE.assign(note=["pump on,\nvalve shut", "", "5 in"] * 4).to_csv(index=False),
    "quoted": TABLE.to_csv(index=False, quoting=1),
    "spaces": CLEAN.replace(",", " , "),
    "order and case": TABLE.iloc[:, ::-1]
    .rename(columns=lambda name: name.upper().replace("_", " "))
    .to_csv(index=False),
    "Bx1": re.sub(r"s(\d)_(\w)", r"B\2\1", HEAD) + "\n" + BODY,
    "no header": BODY,
    "repeated header": CLEAN.replace("\n1.0,", f"\n{HEAD}\n1.0,"),
    "row of units": f"{HEAD}\ns{',µT' * 6}\n{BODY}",
    "milliseconds": with_times("Time (ms)", 1e3 * TIMES),
    "a row a sensor": long_form("time"),
    "sorted by sensor": long_form("Sensor"),
}
for unit, size in {"[mT]": 1e3, "(nT)": 1e-3, "_G": 1e2, " / mG": 0.1, " [Tesla]": 1e6}.items():
    SAVED[unit] = (TABLE.set_index("t_s") / size).add_suffix(unit).to_csv()


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("block", [100, 1 << 20])
def test_text_as_people_save_it(tmp_path, monkeypatch, name, block):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1 << 20 if name in ("old mac", "a note of two lines") else block)
    with noting(NO_UNIT if name.endswith(("no header", "sensor")) else None):
        assert_is_the_recording(load(tmp_path, SAVED[name]))


@pytest.mark.parametrize(
    "style",
    ["%Y-%m-%dT%H:%M:%S.%fZ", "%d.%m.%Y %H:%M:%S,%f", "%m/%d/%Y %I:%M:%S.%f %p", "%d %b %Y %H:%M:%S.%f", "ms", "ns"],
)
def test_dates_and_epochs(tmp_path, style):
    stamps = pd.to_datetime(1_700_000_000 + TIMES, unit="s")
    values = stamps.as_unit(style).astype("int64") if len(style) == 2 else stamps.strftime(style)
    with noting(f"read as {style}" if len(style) == 2 else None):
        assert_is_the_recording(load(tmp_path, with_times("timestamp", values)), 1_700_000_000)


def test_counts_and_a_mapping_from_the_rig(tmp_path):
    style = FileConventions("mm", "uT", 0.5, "tick", "ms", (("s1", ("a", "b", "c")), ("s2", ("f", "e", "d"))))
    table = pd.DataFrame(2 * VALUES, columns=list("abcfed")).assign(tick=1e3 * TIMES)
    assert_is_the_recording(
        load(tmp_path, table.sort_index(axis=1).to_csv(index=False), RIG.replace(conventions=style))
    )
    assert_is_the_recording(load(tmp_path, TABLE.iloc[:, 1:].to_csv(index=False, header=False), rate=4))


@pytest.mark.parametrize("cut", [8, 20, 40])
def test_a_last_line_cut_short_costs_only_that_frame(tmp_path, cut):
    with noting("row 13: the line is cut short"):
        found = load(tmp_path, CLEAN[:-cut])
    np.testing.assert_allclose(found.readings[:11], 1e-6 * VALUES[:11])
    assert np.isnan(found.readings[11, -1]) and len(found.times) == 12


def test_missing_values_and_row_numbers(tmp_path):
    content = "title\n\n" + TABLE.astype(object).mask(
        (TABLE.index == 2)[:, None] & (TABLE.columns == "s1_y"), "N/A"
    ).to_csv(index=False)
    assert np.argwhere(np.isnan(load(tmp_path, content).readings)).tolist() == [[2, 1]]
    assert next(RecordingReader(tmp_path / "run.csv", RIG).parts()).rows.tolist() == list(range(4, 16))


def test_a_spreadsheet_error_in_the_first_column_is_no_comment(tmp_path):
    found = load(tmp_path, CLEAN.replace("\n1.0,", "\n#VALUE!,"))
    assert np.flatnonzero(np.isnan(found.times)).tolist() == [4] and len(found.times) == 12


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        for name in TABLE:
            file[f"run/{name}"] = TABLE[name] * (1 if name == "t_s" else 1e3)
            file[f"run/{name}"].attrs["units"] = "s" if name == "t_s" else "nT"


def write_tdms(path):
    with nptdms.TdmsWriter(path) as file:
        file.write_segment(
            [
                nptdms.ChannelObject("run", name, TABLE[name].to_numpy(), {"wf_increment": 0.25})
                for name in RIG.channel_names
            ]
        )


BINARY = {
    "dated.parquet": lambda path: (
        TABLE.assign(t_s=pd.to_datetime(TIMES, unit="s")).rename(columns={"t_s": "time"}).to_parquet(path)
    ),
    "si.npz": lambda path: np.savez(path, times=TIMES, readings=1e-6 * VALUES),
    "unit.npz": lambda path: np.savez(path, times=TIMES, readings=VALUES, field_unit="uT"),
    "across.mat": lambda path: scipy.io.savemat(path, {"t": TIMES, "B": VALUES.T}),
    "struct.mat": lambda path: scipy.io.savemat(path, {"run": {name: TABLE[name].to_numpy() for name in TABLE}}),
    "columns.h5": write_hdf5,
    "waveform.tdms": write_tdms,
} | {
    f"own.{kind}": lambda path: mpt.save_recording(path, RIG, TIMES, 1e-6 * VALUES)
    for kind in ("csv", "tsv", "parquet", "npz", "h5")
}


@pytest.mark.parametrize("name", BINARY)
def test_other_formats_and_damaged_files(tmp_path, name):
    BINARY[name](path := tmp_path / name)
    with noting(NO_UNIT if name == "across.mat" else None):
        assert_is_the_recording(mpt.load_recording(path, RIG))
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(mpt.InputError, match=name):
        mpt.load_recording(path, RIG)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(str(VALUES[3, 1]), "oops"), r"row 5, column 3 \(s1_y\): expected a number, found 'oops'"),
        (CLEAN.replace("s2_z", "S2 Y"), r"row 1, column 7 \(S2 Y\): channel s2_y is given twice"),
        (CLEAN.replace("s2_z", "other"), r"row 1: no column for 1 of the rig's 6 channels \(s2_z\)"),
        (CLEAN.replace("s1_x", "s1_x [V]"), r"row 1, column 2 .*unknown unit 'V'"),
        (CLEAN.replace("s1_x", "s1_x [counts]"), r"\[recording\] count"),
        (CLEAN.replace("\n1.0,", "\n1.0,7,"), "row 6: it has 8 values"),
        (with_times("time", [f"01/02/2024 10:00:{n:02}" for n in range(12)]), "row 2, column 1 .*day or the month"),
        (TABLE.iloc[:, :5].to_csv(index=False, header=False), "5 columns with no names"),
        (HEAD, "no rows of numbers"),
        ("", "the file is empty"),
        ("a," * 100_000 + "\n1,2,3\n", "more columns than the limit"),
    ],
    ids=range(11),
)
def test_mistakes_are_named(tmp_path, content, message):
    with pytest.raises(mpt.InputError, match=rf"run\.csv.*{message}"):
        load(tmp_path, content)


def test_an_array_of_too_many_columns_is_refused_by_name(tmp_path):
    np.savez(tmp_path / "wide.npz", readings=np.zeros((3, 300_000), np.float32))
    with pytest.raises(mpt.InputError, match=r"wide\.npz: it has 300,000 columns; the limit is 20,000"):
        mpt.load_recording(tmp_path / "wide.npz", mpt.scenario("cube").rig)


def test_rows_keep_their_numbers_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(text_module, "BLOCK_BYTES", 100)
    rig, values = mpt.scenario("paper").rig, np.random.default_rng(404).integers(99, size=(60, 7))
    lines = ["A long title " * 20, "", "t_s," + ",".join(rig.channel_names), *(",".join(map(str, v)) for v in values)]
    (tmp_path / "run.csv").write_text("\n".join(lines))
    assert np.array_equal(np.column_stack(mpt.load_recording(tmp_path / "run.csv", rig)), values)
    lines[50] = "1,2,x,4,5,6,7"
    (tmp_path / "run.csv").write_text("\n".join(lines))
    with pytest.raises(mpt.InputError, match="row 51, column 3"):
        mpt.load_recording(tmp_path / "run.csv", rig)
