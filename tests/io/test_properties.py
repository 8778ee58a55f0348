"""Whatever is drawn, a parser gives back what was written, or an `InputError`."""

import contextlib
import datetime
import warnings

import chex
import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import mptjax as mpt
from mptjax.io import units
from mptjax.io.rig_writer import rig_text
from mptjax.rig.conventions import FileConventions
from tests.io.samples import CLEAN, NAMES, RIG, TABLE, rig_with

NUMBERS = st.floats(-1e6, 1e6, allow_subnormal=False)
SCRAPS = st.text('0123456789.,;:-+eE"#=[]()/ \t\r\n\0aµ', max_size=6)
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 8), SCRAPS), min_size=1, max_size=3)
DATED = TABLE[NAMES].assign(time=pd.date_range("2024-03-21", periods=12, freq="s").strftime("%d.%m.%y %H:%M:%S"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("drawn")


def edited(text, edits):
    for share, length, scrap in edits:
        at = int(share * len(text))
        text = text[:at] + scrap + text[at + length :]
    return text.encode()


@given(
    arrays(float, (2, 3), elements=st.floats(-1, 1).map(lambda value: round(value, 9))),
    st.lists(
        st.text(st.characters(categories=["L", "N", "P", "Zs"]), min_size=1),
        min_size=2,
        max_size=2,
        unique_by=str.casefold,
    ),
    st.sampled_from(list(units.LENGTH)),
    st.sampled_from(list(units.FIELD)),
    st.tuples(*[st.integers(1, 99) | st.sampled_from(["a", "b = 0,5", "top/left"])] * 3),
)
def test_a_rig_survives_its_file(folder, positions, names, length, field, columns):
    style = FileConventions(length, field, columns=((names[0], columns),), dataset="run/2", volt=3.0, reference=columns)
    rig = mpt.Rig.triaxial(positions, names=names, offset=1e-6, conventions=style)
    mpt.save_rig(rig, folder / "rig.toml")
    chex.assert_trees_all_close(mpt.load_rig(folder / "rig.toml"), rig, rtol=1e-13)


@settings(max_examples=60)
@given(
    arrays(float, st.tuples(st.integers(1, 30), st.just(6)), elements=NUMBERS),
    st.permutations(NAMES),
    st.sampled_from([",.", ";,", ";.", "\t,", "\t.", "|.", " ."]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["", "# Prüfstand 3\n", "Run 7\n\n"]),
)
def test_a_table_reads_alike_in_every_dialect(folder, values, order, marks, ending, encoding, title):
    table = pd.DataFrame(values, pd.Index(np.arange(len(values)) / 8, name="t_s"), NAMES)[list(order)]
    text = title + table.add_suffix("[µT]").to_csv(sep=marks[0], decimal=marks[1], lineterminator="\n")
    (folder / "run.csv").write_bytes(text.replace("\n", ending).encode(encoding))
    times, readings = mpt.load_recording(folder / "run.csv", RIG)
    assert np.array_equal(times, table.index) and np.array_equal(readings, 1e-6 * values)


@given(
    st.datetimes(datetime.datetime(1971, 1, 1), datetime.datetime(2067, 1, 1)),
    st.integers(1, 5 * 3600 * 10**6),
    st.sampled_from(["%Y-%m-%d ", "%Y-%m-%dT", "%d.%m.%Y ", "%d.%m.%y ", "%d %b %Y ", ""]),
)
@example(datetime.datetime(2001, 2, 3, 23), 10**9, "%d.%m.%y ")
def test_a_clock_keeps_its_steps(folder, start, microseconds, date):
    stamps = pd.Timestamp(start) + pd.to_timedelta(microseconds * np.arange(12), unit="us")
    TABLE[NAMES].assign(time=stamps.strftime(f"{date}%H:%M:%S.%f")).to_csv(folder / "run.csv", index=False)
    origin = pd.Timestamp(0) if date else stamps[0].normalize()
    expected = (stamps - origin) / pd.Timedelta(1, "s")
    np.testing.assert_allclose(mpt.load_recording(folder / "run.csv", RIG).times, expected, rtol=0, atol=2e-6)


@given(
    st.sampled_from([("T", 1), ("mT", 1e-3), ("µT", 1e-6), ("microtesla", 1e-6), ("Gauss", 1e-4), ("nT", 1e-9)]),
    st.sampled_from([str, str.lower, str.upper]),
    st.sampled_from(["{} [{}]", "{}({})", "{}/{}", "{}_{}", "{} {}"]),
    st.sampled_from(["s1", "top/left", "probe (a)"]),
)
def test_a_unit_is_found_however_it_is_written(folder, unit, case, form, sensor):
    rig = rig_with(RIG.select([0], [sensor]))
    names = [form.format(name, case(unit[0])) for name in rig.channel_names]
    (folder / "run.csv").write_text(",".join(["t_s", *names]) + "\n0,1,2,3\n", "utf-8")
    np.testing.assert_allclose(mpt.load_recording(folder / "run.csv", rig).readings, [unit[1] * np.arange(1, 4)])


@settings(max_examples=150)
@given(EDITS, st.sampled_from([CLEAN, DATED.to_csv(sep=";", index=False)]))
def test_a_damaged_table_is_read_or_refused(folder, edits, text):
    (folder / "run.csv").write_bytes(edited(text, edits))
    with contextlib.suppress(mpt.InputError), warnings.catch_warnings(action="ignore", category=UserWarning):
        times, readings = mpt.load_recording(folder / "run.csv", RIG)
        assert readings.shape == (len(times), 6)


@settings(max_examples=150)
@given(EDITS)
def test_a_damaged_rig_is_read_or_refused(folder, edits):
    (folder / "rig.toml").write_bytes(edited(rig_text(RIG), edits))
    with contextlib.suppress(mpt.InputError):
        assert np.isfinite(mpt.load_rig(folder / "rig.toml").positions).all()
