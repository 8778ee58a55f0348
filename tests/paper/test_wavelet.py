import jax.numpy as jnp
import numpy as np
import pytest
from skimage.restoration import denoise_wavelet

import mptjax as mpt
from mptjax import metrics
from tests.support import assert_gradient


@pytest.mark.filterwarnings("ignore:Level value")
@pytest.mark.parametrize(
    ("frames", "name"), [(37, "coif2"), (499, "coif2"), (500, "coif2"), (501, "coif2"), (200, "sym4"), (3, "db1")]
)
@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray], ids=["numpy", "compiled"])
def test_agrees_with_scikit_image(x64, frames, name, kind):
    series = np.cumsum(np.random.default_rng(frames).normal(size=(frames, 3)), 0)
    expected = [
        denoise_wavelet(column, wavelet=name, wavelet_levels=5, method="VisuShrink", mode="soft") for column in series.T
    ]
    np.testing.assert_allclose(
        mpt.denoise.wavelet(kind(series), wavelet=name, boundary="symmetric").T, expected, atol=1e-10, rtol=0
    )


def test_the_default_keeps_the_slope_at_the_ends():
    ramps = 0.1 * np.arange(500)[:, None] + np.random.default_rng(0).normal(size=(500, 64))
    kept, mirrored = (
        np.diff(mpt.denoise.wavelet(ramps, boundary=b), axis=0)[[0, -1]].mean(1) for b in ("slope", "symmetric")
    )
    np.testing.assert_allclose(kept, 0.1, rtol=0.1)
    assert (mirrored < 0.05).all()


def test_gaps_and_flat_series_stay_as_they_are():
    series = np.random.default_rng(0).normal(size=(500, 4)) * [1, 0, 0, np.nan] + [0, 0, 3, 0]
    series[100:400, 0] = np.nan
    found = mpt.denoise.wavelet(series)
    assert np.array_equal(np.isnan(found), np.isnan(series))
    np.testing.assert_allclose(found[:, 1:3], series[:, 1:3], atol=1e-5)
    assert np.nanstd(found[:, 0]) < 0.4


def test_gradient(x64):
    series = np.cumsum(np.random.default_rng(0).normal(size=(60, 2)), 0)
    assert_gradient(lambda x: (mpt.denoise.wavelet(x) ** 2).sum(), series, 1e-7)


def test_metrics_on_known_series():
    time = np.arange(100)[:, None] / 100
    wave = np.sin(2 * np.pi * 5 * time)
    assert metrics.noise_level(1.1 * wave, wave) == pytest.approx(0.1)
    assert metrics.fluctuation_level(wave + 7, wave) == pytest.approx(0, abs=1e-12)
    assert metrics.improvement(0.04, 0.01) == pytest.approx(75)
    frequency, amplitude = metrics.spectrum(3 * wave + 2, 100)
    np.testing.assert_allclose(amplitude[:, 0], 3 * (frequency == 5) + 2 * (frequency == 0), atol=1e-12)
    np.testing.assert_allclose(metrics.pseudo_log([-0.99, 0, 0.09], -2), [-2, 0, 1])
