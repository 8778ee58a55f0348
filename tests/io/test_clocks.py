import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mptjax as mpt
from mptjax.io import text
from tests.io.samples import CLEAN, NAMES, RIG, TABLE, TIMES, check, columns, noting, refused

READINGS, ELAPSED = TABLE[NAMES], pd.to_timedelta(TIMES, unit="s")
STAMPS = pd.Timestamp("2024-03-21 23:59:59") + ELAPSED
EPOCH, MIDNIGHT = STAMPS[0].timestamp(), 86399

WRITTEN = {
    "past midnight": ({"time": "%H:%M:%S.%f"}, MIDNIGHT),
    "am and pm": ({"time": "%I:%M:%S.%f %p"}, MIDNIGHT),
    "past the hour": ({"time": "%M:%S.%f"}, 3599),
    "two columns": ({"Date": "%Y-%m-%d", "Time": "%H:%M:%S.%f"}, EPOCH),
    "two columns, day first": ({"Date": "%d/%m/%Y", "Time": "%H:%M:%S,%f"}, EPOCH),
    "short year, dots": ({"time": "%d.%m.%y %H:%M:%S.%f"}, EPOCH),
    "short year, month first": ({"time": "%m/%d/%y %H:%M:%S.%f"}, EPOCH),
    "no name": ({"": "%Y-%m-%d %H:%M:%S.%f"}, EPOCH),
}


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize("block", [150, 1 << 20])
def test_text_that_crosses_midnight(tmp_path, monkeypatch, name, block):
    monkeypatch.setattr(text, "BLOCK_BYTES", block)
    styles, start = WRITTEN[name]
    clock = pd.DataFrame({column: STAMPS.strftime(style) for column, style in styles.items()})
    clock.join(READINGS).to_csv(tmp_path / "run.csv", index=False)
    check(tmp_path / "run.csv", start=start)


def test_an_order_of_dates_is_told_by_the_next_day_or_noted(tmp_path):
    path, early = tmp_path / "run.csv", STAMPS - pd.Timedelta(days=20)
    for stamps, style in ((STAMPS, "%y-%m-%d"), (STAMPS, "%d-%m-%y"), (early, "%m/%d/%Y"), (early, "%d/%m/%Y")):
        READINGS.assign(time=stamps.strftime(f"{style} %H:%M:%S.%f")).to_csv(path, index=False)
        check(path, start=stamps[0].timestamp())
    READINGS.assign(time=(STAMPS - pd.Timedelta(hours=1)).strftime("%d/%m/%y %H:%M:%S.%f")).to_csv(path, index=False)
    check(path, "is read as 2024-03-21", start=EPOCH - 3600)
    READINGS.assign(date="01/02/2024", time=STAMPS.strftime("%H:%M:%S.%f")).to_csv(path, index=False)
    check(path, "day or the month first, so times count from midnight", start=MIDNIGHT)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize(("index", "start"), [(STAMPS, EPOCH), (ELAPSED, 0), (ELAPSED.rename("time"), 0)])
def test_a_pandas_index(tmp_path, kind, index, start):
    getattr(READINGS.set_index(index), f"to_{kind}")(tmp_path / f"run.{kind}")
    check(tmp_path / f"run.{kind}", start=start)


def test_parquets_own_types(tmp_path):
    path, date = tmp_path / "run.parquet", {"date": pa.array(STAMPS.date, pa.date32())}
    for kind in (pa.time32("ms"), pa.time64("us")):
        for dates, start in (({}, MIDNIGHT), (date, EPOCH)):
            pq.write_table(pa.table(dates | {"time": pa.array(STAMPS.time, kind)} | columns(READINGS)), path)
            check(path, start=start)
    pq.write_table(pa.table(date | columns(READINGS)), path)
    refused(path, "dates with no time of day.*--rate")
    check(path, rate=4)


@pytest.mark.parametrize(("program", "days"), [("Excel", 25569), ("MATLAB", 719529)])
def test_day_numbers(tmp_path, program, days):
    path = tmp_path / "run.csv"
    READINGS.assign(time=days + (EPOCH + TIMES) / 86400).to_csv(path, index=False)
    check(path, f"read as {program} day numbers", EPOCH, 2e-5)
    check(path, None, EPOCH, 2e-5, time_unit="days")
    READINGS.assign(time=days + 20_000 + TIMES).to_csv(path, index=False)
    check(path, "read as s", days + 20_000)


def test_a_rate_that_disagrees_with_the_clock_is_noted(tmp_path):
    (path := tmp_path / "run.csv").write_text(CLEAN)
    with noting("gives 4 Hz, which disagrees with --rate 24.* 6 times"):
        np.testing.assert_allclose(mpt.load_recording(path, RIG, rate=24).times, TIMES / 6)
    for times in (TIMES, TIMES + 9 * (TIMES > 1), "soon"):  # nor for a gap, or a clock that cannot be read
        READINGS.assign(t_s=times).to_csv(path, index=False)
        check(path, rate=4)
