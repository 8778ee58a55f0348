"""`track` beside a Gaussian filter, filterpy's EKF and RTS smoother, and a Numba one: accuracy, hard cases, speed."""

import itertools
import sys

import jax
import numpy as np

import mptjax as mpt
from benchmarks import peers
from benchmarks.common import announce, header, mahalanobis, noisy, poses, rms, row, steady
from mptjax.metrics import fluctuation_level, noise_level


def levels(truth, position, velocity, moment):
    direction, true = (m / np.linalg.norm(m, axis=-1, keepdims=True) for m in (moment, truth.moment))
    pairs = ((velocity, truth.velocity), (direction, true))
    return [
        noise_level(position, truth.position).mean(),
        *(f(*p).mean() for p in pairs for f in (noise_level, fluctuation_level)),
    ]


def kalman(setup, truth, wander):
    """The filter's and the smoother's position, velocity and direction."""
    starts = zip(
        *(a[:, 0].astype(float) for a in (truth.position, truth.moment, truth.velocity, truth.angular_velocity)),
        strict=True,
    )
    runs = [
        peers.kalman(setup.rig.positions, y.astype(float), setup.rig.noise, 1e-3, x, wander)
        for y, x in zip(truth.readings, starts, strict=True)
    ]
    return [(states[..., :3], states[..., 6:9], states[..., 3:6]) for states in np.swapaxes(runs, 0, 1)]


def gaussian(fit, width):
    position = peers.gaussian_filter(fit.position, width)
    return position, np.gradient(position, 1e-3, axis=-2), peers.gaussian_filter(fit.moment, width)


def accuracy(names=("paper", "cube")):
    for name in names:
        setup = mpt.scenario(name)
        tuning, truth = jax.device_get((setup.simulate(seed=1, recordings=8), setup.split("test")))
        # Each baseline gets the settings that give it the best position on other trajectories.
        trials = {
            w: [levels(tuning, *r)[0] for r in kalman(setup, tuning, w)]
            for w in itertools.product((3e-5, 1e-4, 3e-4, 1e-3), (1, 3, 10))
        }
        best = [min(trials, key=lambda w, i=i: trials[w][i]) for i in (0, 1)]
        runs = {wander: kalman(setup, truth, wander) for wander in set(best)}
        rough = mpt.locate(setup.rig, tuning.readings)
        width = min((2, 3, 5, 8, 12, 18), key=lambda w: levels(tuning, *gaussian(rough, w))[0])
        track = mpt.track(setup.rig.replace(noise=None), truth.readings, truth.times)
        header(name, "position N", "velocity N", "velocity N_f", "orientation N", "orientation N_f")
        row(
            f"`locate`, Gaussian filter of {width} frames",
            *levels(truth, *gaussian(mpt.locate(setup.rig, truth.readings), width)),
        )
        row(f"EKF, wander {best[0]}", *levels(truth, *runs[best[0]][0]))
        row(f"EKF and RTS, wander {best[1]}", *levels(truth, *runs[best[1]][1]))
        row("`track`", *levels(truth, track.position, track.velocity, track.moment))
        print(f"\n95% regions cover {np.mean(mahalanobis(track, truth.position) < 7.815):.1%}; {track}")


def motions(strength, random, frames=3000):
    """Motions that the scenarios lack."""
    time = np.arange(frames) / 1e3
    turn, still = 2 * np.pi * time * 50, np.ones((frames, 1))
    flight = 2 * np.sqrt(2 * 0.07 / 9.81)
    height = 0.012 + 4.905 * (time % flight) * (flight - time % flight)
    tilted = strength * np.array([0.36, 0.48, 0.8]) * still
    circle = np.stack([np.cos(turn), np.sin(turn), 0 * turn], -1)
    return time, {
        "at rest": ([0.04, 0.05, 0.06] * still, tilted),
        "20 frames a turn": (0.05 + 0.03 * circle, strength * (0.8 * circle + [0, 0, 0.6])),
        "bouncing ball": (np.stack([0.03 + 0.01 * time, 0.05 + 0 * time, height], -1), tilted),
        "independent poses": poses(0.01, 0.09, strength, frames, random),
    }


def hard_cases():
    random = np.random.default_rng(2027)
    header("RMS error (mm)", "`locate`", "`track`", "frames left empty")
    for name in ("cube", "paper"):
        setup = mpt.scenario(name)
        rig, (times, cases) = setup.rig.replace(noise=None), motions(setup.strength, random)
        for case, (position, moment) in cases.items():
            readings = noisy(setup.rig, position, moment, random)
            errors = [
                result.position - position for result in (mpt.locate(rig, readings), mpt.track(rig, readings, times))
            ]
            shown = np.isfinite(errors[1][:, 0])
            row(f"{name}, {case}", *(1e3 * rms(e[shown]) for e in errors), np.sum(~shown))
    setup = mpt.scenario("cube")
    truth = jax.device_get(setup.split("test"))
    dirty = truth.readings + 1e-5 * random.choice([-1, 0, 1], truth.readings.shape, p=[0.005, 0.99, 0.005])
    dirty[random.random(dirty.shape) < 0.05] = dirty[:, 240:260] = np.nan
    errors = [
        mpt.track(setup.rig.replace(noise=None), y, truth.times).position - truth.position
        for y in (truth.readings, dirty)
    ]
    clean, spoilt = (1e3 * rms(np.delete(error, np.s_[240:260], 1)) for error in errors)
    print(f"\ncube with 5% missing, 1% spikes and a gap: {spoilt:.4f} mm outside the gap, against {clean:.4f} mm clean")


def compiled_kalman(setup, truth, kicks):
    """A call of the Numba peer that gives its positions."""
    from benchmarks.numba_kalman import smooth

    rig, readings = setup.rig, truth.readings
    deviations = rig.noise.deviation(abs(readings) + 0.03 * abs(readings).max(-1, keepdims=True))
    arguments = (rig.positions, readings, deviations, truth.position[:, 0], truth.moment[:, 0], np.array(kicks))

    def positions():
        states, _, size = smooth(*arguments)
        return size * states[..., :3]

    return positions


def speed():
    header("scenario", "shape", "frames/s", "Numba Kalman", "faster by", "position N over the peer's")
    for name in ("cube", "paper"):
        setup = mpt.scenario(name)
        rig, tuning = setup.rig.replace(noise=None), jax.device_get(setup.simulate(seed=1, recordings=32))
        kicks = min(
            itertools.product((3e-5, 6e-5, 1.2e-4, 2.4e-4), (5e-4, 1e-3, 2e-3, 4e-3)),
            key=lambda k, s=setup, t=tuning: noise_level(compiled_kalman(s, t, k)(), t.position).mean(),
        )
        for recordings, frames in ((200, 500), (2, 200_000), (2, 2000)):
            truth = jax.device_get(setup.simulate(frames, seed=2027, recordings=recordings))
            calls = (
                lambda r=rig, t=truth: mpt.track(r, t.readings, t.times).position,
                compiled_kalman(setup, truth, kicks),
            )
            (ours, theirs), errors = steady(*calls), [np.median(noise_level(call(), truth.position)) for call in calls]
            rates = (f"{recordings * frames / time:,.0f}" for time in (ours, theirs))
            row(name, f"{recordings} × {frames:,}", *rates, theirs / ours, errors[0] / errors[1])


if __name__ == "__main__":
    announce()
    for part in sys.argv[1:] or ("speed", "accuracy", "hard_cases"):
        globals()[part]()
