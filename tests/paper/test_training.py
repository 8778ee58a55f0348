import chex
import numpy as np
import pytest
from flax import nnx

import mptjax as mpt
from benchmarks.common import rms
from mptjax import Examples, Schedule, train
from mptjax.denoise import denoise_poses, load_weights, save_weights
from mptjax.io.save import save_poses
from mptjax.paper.training import loop
from tests.support import simulated

QUICK = Schedule(epochs=60, batch=8, learning_rate=0.01)


@pytest.fixture(scope="module")
def examples():
    truth, random = simulated("paper", recordings=200), np.random.default_rng(0)
    position, moment = truth.position[:40, :100], truth.moment[:40, :100]
    return Examples(
        position + random.normal(0, 2e-3, position.shape),
        moment + random.normal(0, 2e-4, moment.shape),
        position,
        moment,
    )


def test_training_learns_and_resumes_to_the_same_weights(examples, tmp_path, monkeypatch):
    whole = train("cnn", examples, QUICK)
    found = denoise_poses(*examples[:2], weights=whole)
    assert rms(found.position - examples.position) < 0.8 * rms(examples.noisy_position - examples.position)

    def write_then_die(path, tensors, metadata, calls=[], write=loop.write_tensors):  # noqa: B006
        write(path, tensors, metadata)
        calls.append(path)
        if len(calls) == 3:
            raise KeyboardInterrupt
        assert len(calls) <= QUICK.epochs

    monkeypatch.setattr(loop, "write_tensors", write_then_die)
    with pytest.raises(KeyboardInterrupt):
        train("cnn", examples, QUICK, checkpoint=tmp_path / "state")
    chex.assert_trees_all_close(
        train("cnn", examples, QUICK, checkpoint=tmp_path / "state").parameters, whole.parameters, atol=1e-3
    )
    with pytest.raises(mpt.InputError, match="other data or settings"):
        train("cnn", examples, QUICK, seed=1, checkpoint=tmp_path / "state")
    for name in Examples._fields:
        with pytest.raises(mpt.InputError, match="other data or settings"):
            changed = examples._replace(**{name: 1.01 * getattr(examples, name)})
            train("cnn", changed, QUICK, checkpoint=tmp_path / "state")


def test_divergence_stops_training(examples):
    with pytest.raises(mpt.InputError, match="diverged in epoch"):
        train("cnn", examples, QUICK._replace(learning_rate=1e4, decay=False))


def test_command_trains_on_the_users_own_tracks(examples, tmp_path, run):
    for name, (position, moment) in {"noisy": examples[:2], "clean": examples[2:]}.items():
        save_poses(
            tmp_path / f"{name}.csv", np.arange(4000), position=position.reshape(-1, 3), moment=moment.reshape(-1, 3)
        )
    output = tmp_path / "own.safetensors"
    assert (
        run("train", "gru", "--pair", tmp_path / "noisy.csv", tmp_path / "clean.csv", "--epochs", 2, "-o", output)[0]
        == 0
    )
    assert load_weights(output).kind == "gru" and "--epochs 2" in load_weights(output).command
    assert not list(tmp_path.glob("*.checkpoint"))


class Own(nnx.Module):
    """With state that is no parameter: batch statistics, and a random key."""

    def __init__(self, seed, features=6, outputs=None):
        rngs = nnx.Rngs(seed)
        self.scale, self.drop = nnx.BatchNorm(features, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.mix = nnx.Conv(features, outputs or features, 15, rngs=rngs)

    def __call__(self, series):
        return self.mix(self.drop(self.scale(series)))


def test_an_own_module_is_trained_saved_and_loaded(examples, tmp_path):
    module, path = Own(0), tmp_path / "own.safetensors"
    module.scale.var[...] += 3
    trained = train(module, examples, QUICK)
    found = denoise_poses(*examples[:2], denoiser=trained).position
    wavelet = denoise_poses(*examples[:2], denoiser="wavelet").position
    assert rms(found - examples.position) < rms(wavelet - examples.position)
    assert np.array_equal(module.mix.kernel[...], Own(0).mix.kernel[...])
    save_weights(trained, path)
    np.testing.assert_allclose(load_weights(path, Own(1))(*examples[:2])[0], found, atol=1e-7)
    for network, message in (
        (None, "load_weights"),
        (Own(0, 9), r"has shape \(6,\), but the own network needs \(9,\)"),
    ):
        with pytest.raises(mpt.InputError, match=message):
            load_weights(path, network)


def test_a_module_of_the_wrong_shape_is_told_the_right_one(examples):
    with pytest.raises(mpt.InputError, match=r"\(batch, frames, features\) to the same shape.*got \(2, 64, 4\)"):
        train(Own(0, 9, 4), examples)
