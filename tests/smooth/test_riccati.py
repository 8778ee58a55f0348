import jax.numpy as jnp
import numpy as np

from mptjax.smooth.riccati import smooth_linear


def test_agrees_with_the_dense_gaussian(x64):
    random, frames, n = np.random.default_rng(0), 12, 2
    rows, pull, path = (
        random.normal(size=(frames, 3, n)),
        random.normal(size=(frames, n)),
        random.normal(size=(frames, n)),
    )
    information, intervals = rows.mT @ rows, random.uniform(0.5, 2, frames)
    information[5] = pull[5] = 0
    precision = random.uniform(0.1, 30, (frames, n))
    precision[0] = 1e-10
    velocity = np.diff(np.eye(frames), axis=0) / intervals[:-1, None]
    bend = np.diff(velocity, axis=0)
    kicks = np.vstack([np.zeros(n), bend @ path, np.zeros(n)])

    penalty = np.kron(bend, np.eye(n)).T * precision[1:-1].ravel() @ np.kron(bend, np.eye(n))
    covariance = np.linalg.inv(penalty + np.einsum("fij,fg->figj", information, np.eye(frames)).reshape(penalty.shape))
    step = (covariance @ (pull.ravel() - penalty @ path.ravel())).reshape(frames, n)
    through = np.kron((velocity[1:] + velocity[:-1]) / 2, np.eye(n))

    arguments = (np.concatenate([information, pull[..., None]], -1), kicks, precision, intervals, np.full(frames, 0.5))
    found = smooth_linear(*(jnp.asarray(a[..., None]) for a in arguments))
    np.testing.assert_allclose(found.step[..., 0], step, atol=1e-7)
    np.testing.assert_allclose(
        found.covariance[..., 0], np.einsum("fifj->fij", covariance.reshape(frames, n, frames, n)), atol=1e-7
    )
    variance = np.diag(through @ covariance @ through.T).reshape(-1, n)
    np.testing.assert_allclose(np.einsum("fii->fi", found.velocity_covariance[1:-1, ..., 0]), variance, atol=1e-7)
    np.testing.assert_allclose(found.pull[1:-1, :, 0], precision[1:-1] * (bend @ (path + step)), atol=1e-6)
