import dataclasses

import chex
import jax
import numpy as np
import pandas as pd
import pytest

import mptjax as mpt
from mptjax.io.formats import open_table
from tests.io.samples import RIG, TABLE, TIMES, VALUES, check, hdf5, rig_with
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


@pytest.mark.parametrize("kind", ["parquet", "npz", "h5"])
@pytest.mark.parametrize("frames", [1, 3, 5])
def test_a_binary_track_keeps_every_field(tmp_path, track, kind, frames):
    random = np.random.default_rng(1)
    root = random.normal(size=(5, 6, 6)).astype(np.float32)
    track = dataclasses.replace(track, covariance=root @ root.mT, dof=np.arange(5), background=root[:, 0, :3])
    track = dataclasses.replace(
        jax.tree.map(lambda values: values[:frames] if np.ndim(values) else values, track),
        noise=mpt.Noise(random.uniform(size=24), 0.01, floor=True),
        unfitted_background=True,
        faults=(mpt.Fault("cables swapped", ("s1", "=s2"), " by 5 µT"),),
        findings=(mpt.Finding("hum", "50 Hz"),),
    )
    mpt.save_track(track, tmp_path / f"track.{kind}")
    chex.assert_trees_all_equal(mpt.load_track(tmp_path / f"track.{kind}"), track)
    mpt.save_track(dataclasses.replace(track, background=None, noise=None, dof=None), tmp_path / f"track.{kind}")
    found = mpt.load_track(tmp_path / f"track.{kind}")
    assert found.background is found.noise is found.dof is None


def test_a_reference_uses_its_stated_units(tmp_path):
    position = VALUES[:, :3]
    hdf5(tmp_path / "poses.h5", {"t_s": TIMES, "position": position}, {"position": {"Units": "mm"}})
    np.testing.assert_allclose(mpt.load_track(tmp_path / "poses.h5").position, 1e-3 * position)
    table = pd.DataFrame(VALUES, TABLE.t_s, ["x [cm]", "y [cm]", "z [cm]", "mx [emu]", "my [emu]", "mz [mA·m²]"])
    table.to_csv(tmp_path / "poses.csv")
    np.testing.assert_allclose(mpt.load_track(tmp_path / "poses.csv").moment, 1e-3 * VALUES[:, 3:])


def test_a_reference_inside_the_recording(tmp_path):
    path, position = tmp_path / "run.csv", VALUES[::-1, :3]
    TABLE.join(pd.DataFrame(position, columns=["ref_x [cm]", "ref_y [cm]", "ref_z [cm]"])).assign(
        status="moving", id=7
    ).to_csv(path, index=False)
    np.testing.assert_allclose(mpt.load_track(path, rig=RIG).position, 1e-2 * position)
    check(path)
    np.savetxt(path, np.hstack([position, VALUES]))
    found = mpt.load_track(path, rig=rig_with(reference=(1, 2, 3)), rate=4)
    np.testing.assert_allclose(np.c_[found.times, found.position], np.c_[TIMES, 1e-3 * position])
    check(path, reference=(1, 2, 3), rate=4)
