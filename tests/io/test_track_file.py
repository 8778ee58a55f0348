import numpy as np
import pandas as pd
import pytest

import mptjax as mpt
from mptjax.io.formats import open_table
from tests.support import CUBE


@pytest.fixture
def track():
    values = np.random.default_rng(0).normal(size=(7, 5, 3)).astype(np.float32)
    values[:, 2] = np.nan
    covariance = np.eye(6) * np.tile(values[2], 2)[..., None] ** 2
    return mpt.Track(
        values[0],
        values[1],
        covariance,
        values[6, :, 0],
        None,
        np.array([0, 12, 1, 0, 96]),
        1.7e9 + np.arange(5) / 1e3,
        *values[3:5],
        *abs(values[5:]),
    )


@pytest.mark.parametrize("kind", ["csv", "tsv", "parquet", "npz", "h5"])
def test_a_track_opens_whole(tmp_path, track, kind):
    mpt.save_track(track, path := tmp_path / f"track.{kind}", rig=CUBE)
    pd.testing.assert_frame_equal(
        mpt.load_track(path).to_dataframe(), track.to_dataframe(), check_dtype=False, rtol=1e-6
    )
    assert np.array_equal(mpt.load_track(path).times, track.times)
    assert ("[[sensor]]" in open_table(path).metadata.get("rig", "")) == (kind[-2:] != "sv")


def test_the_csv_has_the_documented_columns_and_empty_values(tmp_path, track):
    mpt.save_track(track, tmp_path / "track.csv")
    lines = (tmp_path / "track.csv").read_text().splitlines()
    assert lines[0].startswith(
        "t_s,x_m,y_m,z_m,mx_Am2,my_Am2,mz_Am2,sx_m,sy_m,sz_m,vx_m_s,vy_m_s,vz_m_s,wx_rad_s,wy_rad_s,wz_rad_s,chi_square,status"
    )
    assert ",ok," in lines[1] and ",POOR_FIT|AMBIGUOUS," in lines[2] and "," * 17 + "TOO_FEW_CHANNELS" in lines[3]


def test_a_name_like_a_formula_stays_text(tmp_path):
    rig = CUBE.select([0, 1], ["=1+1", "b"])
    mpt.save_recording(tmp_path / "run.csv", rig, [0, 1], np.full((2, 6), 1e-6))
    assert (tmp_path / "run.csv").read_text().startswith("t_s,'=1+1_x,")
    np.testing.assert_allclose(mpt.load_recording(tmp_path / "run.csv", rig).readings, 1e-6)
