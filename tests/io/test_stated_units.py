"""A unit or a scale that a file states is used, or refused by name."""

import warnings

import nptdms
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io

import mptjax as mpt
from tests.io.samples import CLEAN, NAMES, NANO, RIG, TABLE, TIMES, VALUES, check, columns, hdf5, refused

TICKS = NANO.assign(t_s=1e3 * TIMES).rename(columns={"t_s": "tick"})
UNITS = ["ms"] + ["nT"] * 6
COUNTS = np.round((VALUES - 5) * 1e3).astype(np.int32)
PACKED = {"scale_factor": 1e-3, "add_offset": 5.0}

LAYOUTS = {
    "own, in capitals": (columns(TICKS), {name: {"Units": unit} for name, unit in zip(TICKS, UNITS, strict=True)}),
    "on a group": (columns(TICKS, "run/"), {"run": {"UNITS": "nanotesla", "Time_Unit": "ms"}}),
    "by name": (columns(TICKS), {"/": {f"{name}_units": unit for name, unit in zip(TICKS, UNITS, strict=True)}}),
    "on records": ({"log": TICKS.to_records(index=False)}, {"log": {"unit": "nT", "time_unit": "ms"}}),
    "listed for records": ({"log": TICKS.to_records(index=False)}, {"log": {"units": UNITS}}),
    "on a matrix": ({"tick": 1e3 * TIMES, "B": 1e3 * VALUES}, {"B": {"Unit": "nT", "time_unit": "ms"}}),
    "listed for a matrix": ({"m": TICKS.to_numpy()}, {"m": {"units": ",".join(UNITS), "columns": list(TICKS)}}),
    "in a matrix's name": ({"tick_ms": 1e3 * TIMES, "B_nT": 1e3 * VALUES}, {}),
    "beside a matrix": ({"tick": 1e3 * TIMES, "B": 1e3 * VALUES, "B_unit": "nT", "time_unit": "ms"}, {}),
    "a multiple": ({"tick": 4 * TIMES, "B": 10 * VALUES}, {"B": {"units": "0.1 uT"}, "tick": {"units": "250 ms"}}),
    "packed": ({"tick_s": TIMES, "B": COUNTS}, {"B": PACKED}),
    "packed by a group": ({"tick_s": TIMES} | dict(zip(NAMES, COUNTS.T, strict=True)), {"/": PACKED}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_hdf5(tmp_path, name):
    check(hdf5(tmp_path / "run.h5", *LAYOUTS[name]), time_column="tick")


def test_fill_values_are_missing_and_times_have_an_origin(tmp_path):
    counts, origin = COUNTS.copy(), {"units": "milliseconds since 2023-11-14 22:13:20"}
    counts[2, 1], counts[5, 0] = -99999, 99999
    stated = PACKED | {"_FillValue": -99999, "missing_value": 99999}
    path = hdf5(tmp_path / "run.nc", {"time": 1e3 * TIMES, "B": counts}, {"B": stated, "time": origin})
    times, readings = mpt.load_recording(path, RIG)
    np.testing.assert_allclose(readings, np.where(abs(counts) == 99999, np.nan, 1e-6 * VALUES))
    np.testing.assert_allclose(times - 1_700_000_000, TIMES, atol=1e-6)


def test_parquet(tmp_path):
    path, table = tmp_path / "run.parquet", pa.table(columns(TICKS))
    fields = [field.with_metadata({"Unit": unit}) for field, unit in zip(table.schema, UNITS, strict=True)]
    pq.write_table(table.cast(pa.schema(fields)), path)
    check(path, time_column="tick")
    pq.write_table(table.replace_schema_metadata({"field_unit": "nT", "time_unit": "ms"}), path)
    check(path, time_column="tick")
    (framed := TICKS.copy()).attrs["units"] = dict(zip(TICKS, UNITS, strict=True))
    framed.to_parquet(path)
    check(path, time_column="tick")
    fields = [pa.field(name, pa.int32(), metadata={k: str(v) for k, v in PACKED.items()}) for name in NAMES]
    pq.write_table(pa.table(list(COUNTS.T), pa.schema(fields)), path)
    check(path, rate=4)


@pytest.mark.parametrize("version", ["v7", "v7.3"])
def test_matlab_strings(tmp_path, version):
    with warnings.catch_warnings(action="ignore"):
        import matio
    for text in (np.array([["nT"]], np.dtypes.StringDType()), np.array(["nT"])):
        content = {"times": TIMES[:, None], "readings": 1e3 * VALUES, "field_unit": text}
        matio.save_to_mat(tmp_path / "run.mat", content, version)
        check(tmp_path / "run.mat")


def test_arrays_and_a_struct_of_units(tmp_path):
    np.savez(tmp_path / "run.npz", tick=1e3 * TIMES, B=1e3 * VALUES, Units="nT", time_unit="ms")
    check(tmp_path / "run.npz", time_column="tick")
    scipy.io.savemat(tmp_path / "run.mat", columns(TICKS) | {"units": dict(zip(TICKS, UNITS, strict=True))})
    check(tmp_path / "run.mat", time_column="tick")


@pytest.mark.parametrize("key", ["unit_string", "NI_UnitDescription", "Unit"])
def test_tdms(tmp_path, key):
    stated = {key: "nT", "wf_increment": 250.0, "wf_xunit_string": "ms"}
    with nptdms.TdmsWriter(tmp_path / "run.tdms") as file:
        file.write_segment([nptdms.ChannelObject("run", name, NANO[name].to_numpy(), stated) for name in NAMES])
    check(tmp_path / "run.tdms")


def test_text_with_its_unit_above_the_header_or_beside_another(tmp_path):
    (path := tmp_path / "run.csv").write_text("Unit: 7\n# Units: nT\n" + NANO.to_csv(index=False))
    check(path)
    head, body = NANO.assign(heat=20).to_csv(index=False).split("\n", 1)
    path.write_text(f"{head}\ns{',nT' * 6},degC\n{body}")
    check(path)


def test_volts(tmp_path):
    (TABLE.set_index("t_s") * 20).add_suffix(" [mV]").to_csv(path := tmp_path / "run.csv")
    check(path, volt=50.0)
    refused(path, r"'mV'.*\[recording\] volt", count=50.0)
    (TABLE.set_index("t_s") / 50).to_csv(path)
    check(path, volt=50.0)


def test_what_cannot_be_used_is_named(tmp_path):
    path = tmp_path / "run.h5"
    refused(hdf5(path, columns(), {"/": {"Units": "furlong"}}), "s1_x: unknown unit 'furlong'")
    refused(hdf5(path, columns(), {"t_s": {"units": "ms"}}), "its name says s, but its attributes say ms")
    refused(hdf5(path, {"t": TIMES, "B": VALUES}, {"t": {"units": "Hz"}}), "unknown unit 'Hz'")
    refused(hdf5(path, {"t_s": TIMES, "B": VALUES}, {"B": {"units": ["nT", "uT"]}}), "unknown unit 'nT, uT'")
    check(hdf5(path, columns(), {"s1_x": {"Gain": 2.0}}), "`gain` follows no convention")
    (path := tmp_path / "run.csv").write_text(CLEAN.replace("s1_x", "a [Oe]"))
    refused(path, "unknown unit 'Oe'", columns=(("s1", ("a [Oe]", "s1_y", "s1_z")),))
