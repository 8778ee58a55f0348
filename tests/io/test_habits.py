"""Files as the usual libraries and loggers leave them, which state their units, names and clocks in passing."""

import json

import nptdms
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import tables
import xarray as xr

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
    check,
    columns,
    hdf5,
    noting,
    refused,
    rig_with,
)

PANDAS_WRITES = pytest.mark.filterwarnings("ignore:serializing objects with pickle")
MIXED = [NAMES[i] for i in SHUFFLED]
FIELDS = TABLE[NAMES]
WARMTH = 21 + np.random.default_rng(1).normal(0, 0.1, len(TIMES))


def csv(tmp_path, table):
    table.to_csv(path := tmp_path / "run.csv", index=False)
    return path


def test_classic_netcdf_keeps_its_packing_names_and_clock(tmp_path):
    field = (("time", "channel"), VALUES[:, SHUFFLED] * 1e3, {"units": "nT"})
    data = xr.Dataset({"B": field}, {"time": pd.to_datetime(1.7e9 + TIMES, unit="s"), "channel": MIXED})
    packing = {"B": {"dtype": "i4", "scale_factor": 0.5, "_FillValue": -(2**31)}}
    data.to_netcdf(tmp_path / "run.nc", engine="scipy", encoding=packing)
    check(tmp_path / "run.nc", start=1.7e9)


@pytest.mark.parametrize(
    "stated",
    [
        {"magnetic_field_units": "nT", "T_unit": "degC", "data_unit": "hPa"},
        {"metadata": json.dumps({"units": "nT", "ragged": [1, [2]]})},
        {"units": json.dumps(dict.fromkeys(NAMES, "nT"))},
    ],
)
def test_units_in_other_words_or_in_json(tmp_path, stated):
    check(hdf5(tmp_path / "run.h5", columns(NANO), {"/": stated}))
    pq.write_table(pa.table(columns(NANO), metadata=stated), tmp_path / "run.parquet")
    check(tmp_path / "run.parquet")


def test_units_in_a_group_of_metadata(tmp_path):
    about = {"units": "nT", "t_unit": "ms"}
    scipy.io.savemat(tmp_path / "run.mat", {"time": 1e3 * TIMES, "B": 1e3 * VALUES, "info": about})
    check(tmp_path / "run.mat")
    check(hdf5(tmp_path / "run.h5", {"time": 1e3 * TIMES, "B": 1e3 * VALUES, "meta/-": 0}, {"meta": about}))


@pytest.mark.parametrize("stated", ["nT", ["s"] + ["nT"] * 6, dict.fromkeys(NAMES, "nT")])
@pytest.mark.parametrize("layout", ["fixed", "table"])
@PANDAS_WRITES
def test_units_on_a_pandas_store(tmp_path, layout, stated):
    NANO.to_hdf(tmp_path / "run.h5", key="run", format=layout)
    with tables.open_file(tmp_path / "run.h5", "a") as file:
        file.set_node_attr("/run", "units", stated)
    check(tmp_path / "run.h5")


@PANDAS_WRITES
def test_pandas_columns_of_two_levels(tmp_path):
    names = pd.MultiIndex.from_tuples([name.split("_") for name in MIXED])
    pd.DataFrame(VALUES[:, SHUFFLED], pd.Index(TIMES, name="t_s"), names).to_hdf(tmp_path / "run.h5", key="run")
    check(tmp_path / "run.h5")


def test_a_unit_in_free_text_is_noted(tmp_path):
    (path := tmp_path / "run.csv").write_text("# all fields in nT\n" + CLEAN)
    check(path, "all fields in nT.*read as the rig's uT")
    path.write_text("# fields in µT, noise 100 nT\n" + CLEAN, "utf-8")
    check(path)
    check(hdf5(tmp_path / "run.h5", columns(), {"/": {"comment": "Gauss"}}), "comment = Gauss")


def test_a_scale_holds_apart_from_its_fill_value_or_for_each_column(tmp_path):
    stated = {"run": {"scale_factor": 0.5}, "run/B": {"_FillValue": -1e9}}
    check(hdf5(tmp_path / "run.h5", {"run/t_s": TIMES, "run/B": 2 * VALUES}, stated))
    np.savez(tmp_path / "run.npz", t_s=TIMES, B=VALUES / (scales := 2.0 ** np.arange(6)), scale_factor=scales)
    check(tmp_path / "run.npz")


def test_since_in_capitals(tmp_path):
    stated = {"t": {"units": "Seconds Since 1970-01-02"}}
    check(hdf5(tmp_path / "run.h5", {"t": TIMES, "B": VALUES}, stated), start=86400)


def test_names_decide_the_order_with_or_without_the_times(tmp_path):
    mixed, path = VALUES[:, SHUFFLED], tmp_path / "run.h5"
    for names in (" ".join(MIXED), ["t", *MIXED]):
        check(hdf5(path, {"t_s": TIMES, "B": mixed}, {"B": {"columns": names}}))
    for matrix in (np.c_[TIMES, mixed], np.c_[mixed, TIMES]):
        check(hdf5(path, {"B": matrix}, {"B": {"columns": MIXED}}), NO_UNIT)


@pytest.mark.parametrize("name", ["T", "T [K]", "T (°C)"])
def test_a_temperature_called_t_is_no_clock(tmp_path, name):
    for clock in ("t_s", "time [s]"):
        check(csv(tmp_path, FIELDS.assign(**{name: WARMTH, clock: TIMES})))
    assert np.isnan(mpt.load_recording(csv(tmp_path, FIELDS.assign(**{name: WARMTH})), RIG).times).all()
    check(csv(tmp_path, FIELDS.assign(T=TIMES)), NO_UNIT)


def test_tdms_with_a_temperature_and_channels_named_as_terminals(tmp_path):
    named = {f"Dev1/ai{i}": values.copy() for i, values in enumerate(VALUES.T)} | {"T": WARMTH}
    with nptdms.TdmsWriter(tmp_path / "run.tdms") as file:
        file.write_segment([nptdms.ChannelObject("run", *item, {"wf_increment": 0.25}) for item in named.items()])
    check(tmp_path / "run.tdms", columns=tuple(zip(RIG.names, [(1, 2, 3), (4, 5, 6)], strict=True)))


def test_times_of_day_as_numbers_pass_midnight(tmp_path):
    of_day = (86399 + TIMES) % 86400
    check(csv(tmp_path, FIELDS.assign(t_s=of_day)), start=86399)
    check(csv(tmp_path, FIELDS.assign(date=45838, time=of_day / 86400)), "fractions of a day", start=86399)


def test_a_fast_clock_near_zero_is_not_fractions_of_a_day(tmp_path):
    for step, seconds in ((1e-5, 1e-5), (0.01 / 86400, 0.01)):
        with noting("names no unit"):
            times = mpt.load_recording(csv(tmp_path, FIELDS.assign(time=step * np.arange(12))), RIG).times
        np.testing.assert_allclose(np.diff(times), seconds)


def test_a_reset_index_of_dates_is_the_time(tmp_path):
    check(csv(tmp_path, FIELDS.set_index(pd.to_datetime(1.7e9 + TIMES, unit="s")).reset_index()), start=1.7e9)


def test_triples_with_no_quotes(tmp_path):
    rows = [f"{t},{tuple(row[:3])},{tuple(row[3:])}\n" for t, row in zip(TIMES, VALUES.tolist(), strict=True)]
    (path := tmp_path / "run.csv").write_text(f"t_s,{','.join(RIG.names)}\n" + "".join(rows))
    check(path)


def test_a_position_matrix_keeps_its_scale_and_unit(tmp_path):
    position, path = VALUES[:, :3], tmp_path / "run.h5"
    for stated in ({"units": "mm", "scale_factor": 0.1}, {"units": "0.1 mm"}):
        hdf5(path, {"t_s": TIMES, "pos": 1e4 * position}, {"pos": stated})
        np.testing.assert_allclose(mpt.load_track(path).position, position)
    hdf5(path, {"t_s": TIMES, "B": VALUES, "pos": 100 * position, "pos_unit": "cm"})
    rig = rig_with(reference=("pos x", "pos y", "pos z"), length_unit="mm")
    np.testing.assert_allclose(mpt.load_track(path, rig=rig).position, position)


@PANDAS_WRITES
def test_refusals_name_the_change(tmp_path, monkeypatch):
    refused(hdf5(tmp_path / "run.dat", columns()), "it is not text.*extension")
    TABLE.to_hdf(tmp_path / "run.h5", key="run", complib="blosc", complevel=1)
    refused(tmp_path / "run.h5", "compressed by blosc.*gzip")
    pq.write_table(pa.table({name: np.zeros(10**6, "f4") for name in NAMES[:2]}), tmp_path / "run.parquet")
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 10**6)
    refused(tmp_path / "run.parquet", "it unpacks to")


@pytest.mark.parametrize("line", ["background none", "Background -> none", "backgruond is none."])
def test_a_mistyped_background_is_answered_with_a_line_that_loads(tmp_path, line):
    (path := tmp_path / "rig.toml").write_text(f'{line}\nlength_unit = "mm"\n')
    with pytest.raises(mpt.InputError, match='line 1: expected background = "none"'):
        mpt.load_rig(path)


def test_a_key_and_a_colon_is_no_title(tmp_path):
    body = '\nlength_unit = "mm"\nfield_unit = "uT"\n[[sensor]]\nposition = [0, 0, 0]\n'
    (path := tmp_path / "rig.toml").write_text("Magnet: N52 sphere" + body)
    assert mpt.load_rig(path).sensors == 1
    path.write_text("moment: 0.05 Am2" + body)
    with pytest.raises(mpt.InputError, match="line 1: expected moment = "):
        mpt.load_rig(path)
