import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from mptjax import InputError, paper
from tests.support import PAPER, dipole, poses

POSITION, MOMENT = poses(200, 1, 0.02, 0.09, 1e-3)
BETA, BRANCHES = np.arctan2(POSITION[:, 2], POSITION[:, 1]), np.array([[1], [-1]])


def fields(position):
    return dipole(position, MOMENT, PAPER.positions).swapaxes(0, 1)


def test_the_rotation_is_that_of_eq_5():
    np.testing.assert_allclose(paper.rotation(BETA), Rotation.from_euler("x", BETA[:, None]).as_matrix(), atol=1e-6)


@pytest.mark.parametrize("tilted", [False, True])
def test_one_branch_gives_the_pose_in_its_plane(x64, tilted):
    position = POSITION if tilted else POSITION * [1, 1, 0]
    found, moment = paper.planar_solution(*fields(position), 0.1, BRANCHES, BETA * tilted)
    right = np.argmin(paper.misfit(BETA * tilted, *fields(position), BRANCHES), 0), np.arange(200)
    np.testing.assert_allclose(found[right], position, atol=1e-7)
    np.testing.assert_allclose(moment[right], MOMENT, atol=1e-8)


def test_the_misfit_is_in_tesla_and_newton_s_steps_remove_it(x64):
    (b0, b1), beta = fields(POSITION), BETA + 0.002
    branch = BRANCHES[np.argmin(paper.misfit(BETA, b0, b1, BRANCHES), 0), 0]
    left = dipole(*paper.planar_solution(b0, b1, 0.1, branch, beta), PAPER.positions)[:, 1] - b1
    np.testing.assert_allclose(paper.misfit(beta, b0, b1, branch), np.linalg.norm(left, axis=1), rtol=1e-6)
    for _ in range(6):
        beta = paper.beta_step(beta, b0, b1, branch)
    assert np.mean(abs(beta - BETA) < 1e-8) > 0.85
    with pytest.raises(InputError, match="do not broadcast"):
        paper.beta_step(BETA[:5], b0, b1)


def test_the_average_leaves_out_missing_pairs():
    position = np.array([[1.0, 0, 0], [np.nan] * 3, [4, 3, 0]])
    np.testing.assert_allclose(paper.pair_average(position, 2 * position), [[2.5, 1.5, 0], [5, 3, 0]])
    np.testing.assert_allclose(paper.pair_average(position, position, [2, 9, 1])[0], [2, 1, 0])
