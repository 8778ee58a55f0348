"""Which arrays are the recording, and in what order its columns come."""

import gzip
import pickle
import warnings
import zipfile

import h5py
import nptdms
import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io

import mptjax as mpt
from mptjax.io import limits
from tests.io.samples import (
    CLEAN,
    NAMES,
    NANO,
    NO_UNIT,
    RIG,
    SHUFFLED,
    TABLE,
    TIMES,
    VALUES,
    assert_is_the_recording,
    check,
    columns,
    hdf5,
    refused,
    rig_with,
)

OTHER, RUN = 2 * TABLE, {"t_s": TIMES, "B": VALUES}
MIXED, MIXED_NAMES = VALUES[:, SHUFFLED], [NAMES[i] for i in SHUFFLED]
BLOCKS = VALUES[:, [0, 3, 1, 4, 2, 5]]
BY_NUMBER = (("s1", (1, 3, 5)), ("s2", ("2", "4", "6")))


def matlab(path, content, version):
    with warnings.catch_warnings(action="ignore"):
        import matio

        matio.save_to_mat(path, content, version)


def tdms(path, channels):
    with nptdms.TdmsWriter(path) as file:
        file.write_segment([nptdms.ChannelObject(*channel) for channel in channels])
    return path


def to_hdf(table, path, **options):
    with warnings.catch_warnings(action="ignore"):  # PyTables warns as it pickles
        table.to_hdf(path, **{"key": "run"} | options)


def workbook(path):
    with pd.ExcelWriter(path) as file:
        pd.DataFrame({"notes": ["bed A"]}).to_excel(file, sheet_name="notes")
        for name, table in (("first", TABLE), ("second", OTHER)):
            table.to_excel(file, sheet_name=name, startrow=2, index=False)


TWO_RUNS = {
    "groups.h5": lambda path: hdf5(path, columns(TABLE, "first/") | columns(OTHER, "second/")),
    "records.h5": lambda path: hdf5(path, {"first": TABLE.to_records(), "second": OTHER.to_records()}),
    "matrices.h5": lambda path: hdf5(path, {"t_s": TIMES, "first": VALUES.T, "second": 2 * VALUES.T}),
    "pandas.h5": lambda path: (to_hdf(TABLE, path, key="first"), to_hdf(OTHER, path, key="second", format="table")),
    "structs.mat": lambda path: scipy.io.savemat(path, {"first": RUN, "second": columns(OTHER)}),
    "tables.mat": lambda path: matlab(path, {"first": TABLE, "second": OTHER}, "v7.3"),
    "arrays.npz": lambda path: np.savez(path, t_s=TIMES, first=VALUES, second=2 * VALUES),
    "groups.tdms": lambda path: tdms(
        path, [(group, *item) for group, t in (("first", TABLE), ("second", OTHER)) for item in columns(t).items()]
    ),
    "sheets.xlsx": workbook,
}


@pytest.mark.parametrize("name", TWO_RUNS)
def test_two_runs_are_listed_and_the_rig_chooses(tmp_path, name):
    TWO_RUNS[name](path := tmp_path / name)
    refused(path, r"first.*second.*\[recording\] dataset")
    refused(path, "'third'.*first.*second", dataset="third")
    check(path, dataset="First")
    np.testing.assert_allclose(mpt.load_recording(path, rig_with(dataset="second")).readings, 2e-6 * VALUES)


def structs(**fields):
    array = np.empty(len(next(iter(fields.values()))), [(name, object) for name in fields])
    for name, values in fields.items():
        for i, value in enumerate(values):
            array[name][i] = value
    return array


HALVES = [VALUES[:, :3], VALUES[:, 3:]]
ONE_RUN = {
    "nested.mat": {"run": {"data": RUN, "operator": "A. N."}},
    "settings.mat": columns() | {"offset": dict.fromkeys(NAMES, 3.0)},
    "names.mat": {"t_s": TIMES, "B": MIXED, "labels": np.array(MIXED_NAMES, object)},
    "sensors.mat": {"t_s": TIMES, "sensor": structs(name=["s2", "s1"], B=HALVES[::-1])},
    "frames.mat": {"log": structs(**columns())},
    "names.npz": {"t_s": TIMES, "readings": 1e-6 * MIXED, "columns": MIXED_NAMES},
    "records.npz": {"data": TABLE.iloc[:, ::-1].to_records()},
    "three axes.npz": {"t_s": TIMES, "B": VALUES.reshape(12, 2, 3)},
    "coefficients.npz": RUN | {"mixing": np.eye(6), "spectrum": np.ones((40, 6))},
    "names.h5": {"t_s": TIMES, "B": MIXED.T, "about/channel_names": MIXED_NAMES},
    "sensor names.h5": {"t_s": TIMES, "B": np.hstack(HALVES[::-1]), "sensors": ["s2", "s1"]},
    "axis names.h5": {"t_s": TIMES, "B": VALUES[:, ::-1].reshape(12, 2, 3), "sensor": ["s2", "s1"], "axis": [*"zyx"]},
    "a group a sensor.h5": {"t_s": TIMES} | {name.replace("_", "/"): TABLE[name] for name in NAMES},
    "a matrix a sensor.h5": {"s1/B": HALVES[0], "s2/B": HALVES[1].T, "s1/t_s": TIMES, "s2/t_s": TIMES},
    "a clock elsewhere.h5": {"clock/t_s": TIMES, "data/B": VALUES},
}


@pytest.mark.parametrize("name", ONE_RUN)
def test_one_run_among_other_things(tmp_path, name):
    path = tmp_path / name
    {".mat": scipy.io.savemat, ".npz": lambda p, c: np.savez(p, **c), ".h5": hdf5}[path.suffix](path, ONE_RUN[name])
    check(path)


def test_a_nested_struct_does_not_hide_the_top_level(tmp_path):
    path, nested = tmp_path / "run.mat", {"t_s": TIMES, "readings": 2 * VALUES}
    for top in (RUN, columns()):
        scipy.io.savemat(path, top | {"earlier": nested})
        check(path, "left earlier/readings")
    scipy.io.savemat(path, {"run": structs(t_s=[TIMES, TIMES], B=[2 * VALUES, VALUES])})
    check(path, dataset="run(2)")


def test_sensors_with_clocks_of_their_own(tmp_path):
    arrays = ONE_RUN["a matrix a sensor.h5"] | {"s2/t_s": TIMES + 1}
    check(hdf5(tmp_path / "run.h5", arrays), "s2/t_s is up to 1 s from s1/t_s")


@pytest.mark.parametrize("options", [{}, {"format": "table"}, {"format": "table", "data_columns": True}])
@pytest.mark.parametrize("index", [None, "dates", "durations"])
def test_pandas_hdf5_is_read_by_name_and_never_unpickled(tmp_path, monkeypatch, options, index):
    table = TABLE.iloc[:, ::-1].assign(operator="A", frame=range(12))
    if index:
        times = pd.to_timedelta(table.pop("t_s").to_numpy(), unit="s")
        table.index = times + pd.Timestamp(0, tz="CET") if index == "dates" else times
    to_hdf(table, tmp_path / "run.h5", **options)
    for name in ("loads", "load", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    check(tmp_path / "run.h5")


def test_pandas_tables_with_no_names_or_with_bytes(tmp_path):
    for kind in ("fixed", "table"):
        to_hdf(pd.DataFrame(VALUES), tmp_path / f"{kind}.h5", format=kind)
        check(tmp_path / f"{kind}.h5", rate=4)
    TABLE.assign(packet=b"\xff\x00", history=[[1, 2]] * 12).to_parquet(tmp_path / "run.parquet")
    check(tmp_path / "run.parquet")


@pytest.mark.parametrize("version", ["v7", "v7.3"])
def test_matlab_tables(tmp_path, version):
    matlab(path := tmp_path / "run.mat", {"T": NANO.iloc[:, ::-1]}, version)
    import matio

    # mat-io writes no units of its own accord.
    stored, cells = matio.load_from_mat(path, raw_data=True)["T"], np.empty((1, 7), object)
    for i, unit in enumerate(["nT"] * 6 + ["s"]):
        cells[0, i] = np.array([unit])
    stored.properties["props"]["VariableUnits"][0, 0] = cells
    matlab(path, {"T": stored}, version)
    check(path)
    timetable = pd.DataFrame(VALUES, pd.to_timedelta(TIMES, unit="s"), [f"B_{i + 1}" for i in range(6)])
    matlab(path, {"T": timetable}, version)
    check(path)


def test_npy(tmp_path):
    np.save(path := tmp_path / "run.npy", TABLE.iloc[:, ::-1].to_records())
    check(path)
    np.save(path, TABLE.to_numpy())
    check(path, NO_UNIT)
    np.save(path, np.array([{}], object))
    refused(path, "pickled objects")


def test_tdms_is_timed_by_its_sensors(tmp_path):
    sensors = [("run", name, TABLE[name].to_numpy(), {"wf_increment": 0.25}) for name in NAMES]
    slow = [
        (group, name, 9 * TIMES, {"wf_increment": 2.0}) for group, name in (("aux", "Time"), ("run", "Temperature"))
    ]
    check(tdms(path := tmp_path / "run.tdms", slow + sensors))
    refused(
        tdms(path, [*sensors[:5], (*sensors[5][:3], {"wf_increment": 0.5})]), "every 0.25 s, but run/s2_z every 0.5"
    )


@pytest.mark.parametrize("name", ["run.txt", "run.npy", "run.h5"])
def test_columns_by_number(tmp_path, name):
    path, matrix = tmp_path / name, np.column_stack([BLOCKS, np.arange(12), 1e3 * TIMES])
    {".txt": np.savetxt, ".npy": np.save, ".h5": lambda p, m: hdf5(p, {"m": m.T})}[path.suffix](path, matrix)
    check(path, columns=BY_NUMBER, rate=4)
    check(path, columns=BY_NUMBER, time_column=8, time_unit="ms")
    refused(path, "columns with no names.*by number")
    refused(path, "column 9 .* only 8 columns", columns=BY_NUMBER, time_column=9)


def test_a_counter_that_comes_last_does_not_shift_the_channels(tmp_path):
    for first in (VALUES[:, 0], np.exp(TIMES)):
        np.savetxt(path := tmp_path / "run.txt", np.column_stack([first, VALUES[:, 1:], np.arange(12)]))
        refused(path, "does not rise as a time does")


@pytest.mark.parametrize("kind", ["csv", "parquet", "npz", "h5"])
def test_a_saved_recording_loads_with_the_same_rig(tmp_path, kind):
    style = {"columns": (("s1", (2, 4, 7)),), "time_column": "tick", "time_unit": "ms", "dataset": "run2", "volt": 3.0}
    mpt.save_recording(tmp_path / f"run.{kind}", rig_with(**style), TIMES, 1e-6 * VALUES)
    check(tmp_path / f"run.{kind}", **style)
    slashed = rig_with(RIG.select([0, 1], ["top/left", "top/right"]))
    mpt.save_recording(tmp_path / f"run.{kind}", slashed, TIMES, 1e-6 * VALUES)
    assert_is_the_recording(mpt.load_recording(tmp_path / f"run.{kind}", slashed))


@pytest.mark.parametrize(
    "form", ["({}, {}, {})", "[{} {} {}]", "(np.float64({}), np.float64({}), np.float64({}))", list]
)
def test_a_cell_for_each_sensor(tmp_path, form):
    cells = [[list(row) if form is list else form.format(*row) for row in 1e3 * half] for half in HALVES]
    table = pd.DataFrame({"t_s": TIMES, "Sensor 2 (nT)": cells[1], "Sensor 1 (nT)": cells[0]})
    table.to_parquet(tmp_path / "run.parquet")
    check(tmp_path / "run.parquet")
    if form is not list:
        table.to_csv(path := tmp_path / "run.csv")
        check(path)
        table.iloc[3, 1] = "(1, 2)"
        table.to_csv(path)
        refused(path, r"row 5, column 3 .*expected \(x, y, z\), found '\(1, 2\)'")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
@pytest.mark.parametrize("name", ["run.txt", "run.txt.gz"])
def test_text_as_windows_saves_it(tmp_path, encoding, name):
    table = TABLE.set_index("t_s").add_suffix(" (µT)").assign(**{"Wärme °C": "grün"})
    table.to_csv(tmp_path / name, sep="\t", encoding=encoding, lineterminator="\r\n")
    check(tmp_path / name)


@pytest.mark.parametrize("times", [True, False])
def test_labview(tmp_path, times):
    def segment(rows):
        each = {"Samples": "6", "Y_Unit_Label": "nT", "X0": "0,0E+0", "Delta_X": "0,25", "***End_of_Header***": ""}
        body = NANO[rows].assign(t_s=TIMES[rows] if times else "").to_csv(sep="\t", decimal=",", index=False)
        body = body.replace("t_s", "X_Value").replace("s2_z", "s2_z\tComment")[:-1] + "\tpump on\n"
        return "\t\n" + "".join(key + f"\t{value}" * 6 + "\n" for key, value in each.items()) + body

    text = "LabVIEW Measurement\t\nSeparator\tTab\n***End_of_Header***\t\n" + segment(slice(6)) + segment(slice(6, 12))
    (tmp_path / "run.lvm").write_text(text)
    check(tmp_path / "run.lvm")


def test_excel_keeps_its_rows_numbers_and_its_dates(tmp_path):
    table = TABLE.assign(t_s=pd.to_datetime(1.7e9 + TIMES, unit="s")).rename(columns={"t_s": "Time"})
    table.to_excel(path := tmp_path / "run.xlsx", startrow=1, startcol=1, index=False)
    check(path, start=1.7e9)
    book = openpyxl.load_workbook(path)
    book.active["D5"] = "oops"
    book.save(path)
    refused(path, r"row 5, column 4 \(s1_y\): expected a number")
    for row in range(1, 300):
        book.active.cell(row, 16_384).number_format = "0.0"
    book.save(path)
    refused(path, "nearly all of its cells are empty")


def test_a_refusal_says_what_the_file_holds(tmp_path):
    path = tmp_path / "run.h5"
    refused(hdf5(path, {"t_s": TIMES, "B": VALUES[:, :5]}), r"5 columns with no names.*holds B \(12 × 5\), t_s \(12\)")
    refused(hdf5(path, {"t_s": TIMES[1:], "B": VALUES}), "11 times but 12 frames")
    refused(hdf5(path, RUN | {"names": list("abcdef")}), "The columns are .*B/a.*`columns`")
    refused(hdf5(path, columns() | {"s2_y": TIMES[1:]}), "s2_y has 11 values")
    refused(
        hdf5(path, {"cube": np.ones((12, 3, 2)), "sensor": ["s1", "s2"]}), r"cube must have shape \(frames, channels\)"
    )
    refused(hdf5(path, columns()), "its arrays have no order", columns=BY_NUMBER)


def test_compressed_input_keeps_the_limits(tmp_path, monkeypatch):
    path, wide = tmp_path / "run.csv.gz", "1," * 50_000
    for text, message in ((CLEAN + "1" * 3_000_000, "a line is longer"), (wide, "more columns than the limit")):
        path.write_bytes(gzip.compress(text.encode()))
        refused(path, message)
    monkeypatch.setattr(limits, "ANY_RATIO_BYTES", 10_000)
    path.write_bytes(gzip.compress(CLEAN.encode() + b"\n" * 1_000_000))
    refused(path, "more than 200 times its size")
    path.write_bytes(gzip.compress(CLEAN.encode())[:-20])
    refused(path, "not a readable gzip file")
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file.create_dataset("readings", (10**10, 6), float, compression="gzip")
    refused(tmp_path / "run.h5", "unpacks to 447.0 GB; the limit is 8 GB")

    for name in ("MAX_UNPACKED_BYTES", "MAX_WORKBOOK_BYTES"):
        monkeypatch.setattr(limits, name, 100_000)
    zeros = {"readings": np.zeros((10_000, 6))}
    np.savez_compressed(tmp_path / "run.npz", **zeros)
    scipy.io.savemat(tmp_path / "run.mat", {"run": zeros}, do_compression=True)
    with zipfile.ZipFile(tmp_path / "run.xlsx", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("xl/sharedStrings.xml", " " * 500_000)
    for kind in ("npz", "mat", "xlsx"):
        refused(tmp_path / f"run.{kind}", "it unpacks to")
