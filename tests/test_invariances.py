"""Moving, turning or scaling a rig, or reordering its sensors, changes nothing that it sees."""

import functools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import mptjax as mpt
from tests.support import CUBE, simulated


def vectors(size):
    return st.lists(st.floats(-size, size), min_size=3, max_size=3).map(np.array)


CHANGES = {
    "shift": vectors(10),
    "turn": vectors(3).map(lambda vector: Rotation.from_rotvec(vector).as_matrix()),
    "scale": st.floats(-2, 2).map(lambda power: 10**power),
    "order": st.permutations(range(8)),
}
RIG = CUBE.replace(volume=mpt.Cylinder([0.05, 0.05, 0], [0, 0, 1], 0.07, 0.1), offset=np.linspace(0, 2e-6, 24))


def changed(rig, shift, turn, scale, order):
    """The rig, what becomes of a point, and the new order of the channels."""

    def moved(points):
        return scale * (points @ turn.T + shift)

    volume = mpt.Cylinder(moved(rig.volume.base), turn @ rig.volume.axis, 0.07 * scale, 0.1 * scale)
    source = rig.source and mpt.CylinderMagnet(scale * rig.source.diameter, scale * rig.source.height)
    rig = rig.replace(positions=moved(rig.positions), axes=rig.axes @ turn.T, volume=volume, source=source)
    return rig.select(order).replace(names=None), moved, np.arange(24).reshape(8, 3)[order].ravel()


@functools.cache
def results():
    truth = simulated("cube")
    readings = truth.readings + RIG.offset
    return readings, mpt.locate(RIG, readings), mpt.track(RIG, readings, truth.times)


@given(source=st.sampled_from([None, mpt.CylinderMagnet(0.004, 0.012)]), **CHANGES)
def test_readings_and_bounds(source, shift, turn, scale, order):
    before, truth = RIG.replace(source=source), simulated("cube")
    (rig, moved, channels), pose = (
        changed(before, shift, turn, scale, order),
        (truth.position[::70], truth.moment[::70]),
    )
    new = moved(pose[0]), scale**3 * pose[1] @ turn.T
    np.testing.assert_allclose(rig.measure(*new), before.measure(*pose)[:, channels], atol=1e-9)
    expected = scale**2 * turn @ mpt.error_bound(before, *pose)[:, :3, :3] @ turn.T
    np.testing.assert_allclose(mpt.error_bound(rig, *new)[:, :3, :3], expected, atol=1e-3 * expected.max())


@given(**CHANGES)
def test_poses(shift, turn, scale, order):
    (rig, moved, channels), (readings, fit, track) = changed(RIG, shift, turn, scale, order), results()
    found = mpt.locate(rig, readings[:, channels]), mpt.track(rig, readings[:, channels], track.times)
    for new, old in zip(found, (fit, track), strict=True):
        errors = scale * np.linalg.norm(old.position_error, axis=1)
        assert np.array_equal(new.status, old.status)
        assert (np.linalg.norm(new.position - moved(old.position), axis=1) < 0.15 * errors).all()
        np.testing.assert_allclose(np.linalg.norm(new.position_error, axis=1), errors, rtol=0.05)
        np.testing.assert_allclose(new.moment, scale**3 * old.moment @ turn.T, atol=1e-4 * scale**3)
