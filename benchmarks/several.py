"""Several magnets beside the joint bound and SciPy: `python -m benchmarks.several [column] [flat] [cures] [memory]`."""

import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from scipy.optimize import least_squares, linear_sum_assignment

import mptjax as mpt
from benchmarks import peers
from benchmarks.common import announce, command, header, rms, row, seconds, sphere_rig

SEED, FRAMES, NOISE, APART = 2027, 4000, mpt.Noise(2e-7), 0.01


def column_rig():
    """Twenty-four sensors on a helix around a bed."""
    turn = np.arange(24)
    points = np.column_stack([0.058 * np.cos(2.4 * turn), 0.058 * np.sin(2.4 * turn), (turn + 0.5) / 120])
    return mpt.Rig.triaxial(points, volume=mpt.Cylinder([0, 0, 0], [0, 0, 1], 0.05, 0.2), noise=NOISE)


def flat_rig():
    board = np.indices((6, 6, 1)).reshape(3, -1).T * 0.03
    return mpt.Rig.triaxial(board, volume=mpt.Box([0, 0, 0.015], [0.15, 0.15, 0.055]), noise=NOISE)


def moving(rig, magnets, frames=FRAMES, **options):
    """Alike magnets, in the first recording where they keep `APART`, or else in the one where they come least close."""
    batch = jax.device_get(
        mpt.simulate(rig, frames, magnets=magnets, strength=0.05, seed=SEED, recordings=40, **options)
    )
    gaps = np.linalg.norm(batch.position[:, :, None, ::5] - batch.position[:, None, :, ::5], axis=-1)
    best = (gaps.min(-1) + np.eye(magnets)).min((1, 2)).clip(max=APART).argmax()
    return batch.times, batch.readings[best], batch.position[best], batch.moment[best]


def scattered(rig, magnets):
    """Independent frames, of magnets that differ in strength."""
    strengths = 0.05 * np.linspace(1, 0.6, magnets)
    batch = jax.device_get(mpt.simulate(rig, 1, magnets=magnets, strength=strengths, seed=SEED, recordings=3 * FRAMES))
    gaps = np.linalg.norm(batch.position[:, :, None] - batch.position[:, None], axis=-1)[..., 0]
    kept = np.flatnonzero((gaps + np.eye(magnets)).min((1, 2)) > 1.5 * APART)[:FRAMES]
    return None, batch.readings[kept, 0], *(a[kept, :, 0].swapaxes(0, 1) for a in (batch.position, batch.moment))


def scipy_fit(sensors, reading, start):
    def model(pose):
        return peers.field_and_jacobian(sensors, *np.split(pose.reshape(-1, 6), 2, 1))

    def residual(pose):
        return 1e6 * (peers.field(sensors, *np.split(pose.reshape(-1, 6), 2, 1)).sum(0).ravel() - reading)

    return least_squares(residual, start.ravel(), lambda pose: 1e6 * np.hstack(model(pose)[1]), method="lm").x


def paired(result, position, whole):
    """Errors, stated errors and `ok` in the true order: one for the `whole` recording, so that a swap is an error."""
    apart = np.nan_to_num(np.linalg.norm(position[:, None] - result.position, axis=-1), nan=1).transpose(2, 0, 1)
    order = np.array([linear_sum_assignment(a)[1] for a in (apart.mean(0, keepdims=True) if whole else apart)]).T
    at = order, np.arange(position.shape[1])
    return result.position[at] - position, result.position_error[at], result.ok[at]


def table(rig, cases):
    header(
        "", "magnets", "ok (%)", "6 errors off (%)", "covered (%)", "error over the bound", "µs a frame", "times SciPy"
    )
    for solve, magnets in cases:
        times, readings, position, moment = (moving if solve is mpt.track else scattered)(rig, magnets)

        def call(solve=solve, arguments=(rig.replace(noise=None, magnets=magnets), readings, times)):
            return solve(*arguments)

        error, stated, ok = paired(call(), position, solve is mpt.track)
        starts = np.concatenate([position + 5e-4, moment], -1).astype(float)
        theirs = (
            seconds(lambda y=readings, s=starts: [scipy_fit(rig.positions, y[i], s[:, i]) for i in range(100)]) / 100
        )
        ours = seconds(call) / len(readings)
        bound = np.einsum("...ii", mpt.error_bound(rig, position, moment, magnets=magnets)[..., :3, :3])
        shares = ok.mean(), (ok & (abs(error) > 6 * stated).any(-1)).mean(), np.mean((abs(error) < 1.96 * stated)[ok])
        ratio = np.sqrt(np.mean(((error**2).sum(-1) / bound)[ok]))
        row(f"`{solve.__name__}`", magnets, *(100 * share for share in shares), ratio, 1e6 * ours, theirs / ours)


def column():
    table(column_rig(), [(mpt.locate, 2), (mpt.locate, 4), (mpt.track, 2), (mpt.track, 4), (mpt.track, 8)])


def flat():
    table(flat_rig(), [(mpt.locate, 3), (mpt.track, 3)])


def cures():
    rig, errors = column_rig(), []
    offsets = mpt.StrayField([2e-5, 0, 4.6e-5], offset=np.random.default_rng(SEED).normal(0, 3e-6, rig.channels))
    stray = [offsets, mpt.StrayField([8e-7, 3e-7, -5e-7], frequency=59.97)]
    for times, readings, position, _ in (
        moving(rig, 2),
        moving(rig.replace(source=mpt.CylinderMagnet(0.003, 0.009)), 2, stray=stray),
    ):
        track = mpt.track(rig.replace(noise=None), readings, times, magnets=2)
        error, _, ok = paired(track, position, True)
        errors.append(rms(error[ok]))
    kinds = ", ".join(finding.kind for finding in track.findings)
    ratio = errors[1] / errors[0]
    print(f"\nTwo magnets with a shape, hum and offsets: {ratio:.2f} of perfect, {ok.mean():.1%} ok; {kinds}")


def memory():
    rig = sphere_rig(128, noise=mpt.Noise(5e-8), magnets=8)
    header("8 magnets, 128 sensors: frames", "`mptjax track` (s)", "peak memory (MB)", "ok (%)")
    with tempfile.TemporaryDirectory() as name:
        rig_file, run, output = (Path(name) / file for file in ("rig.toml", "run.parquet", "track.parquet"))
        mpt.save_rig(rig.replace(noise=None), rig_file)
        truth = mpt.simulate(rig, 50_000, strength=0.05, seed=SEED)
        mpt.save_recording(run, rig, truth.times, truth.readings)
        row("50,000", *command("track", run, "--rig", rig_file, "-o", output), 100 * mpt.load_track(output).ok.mean())


if __name__ == "__main__":
    announce()
    for part in sys.argv[1:] or ("column", "flat", "cures", "memory"):
        globals()[part]()
