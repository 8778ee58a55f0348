"""The likeliest cause of a misfit that no fitted term explains."""

import dataclasses

import numpy as np

from mptjax.conditions.scene import MOST_UNKNOWNS, Scene
from mptjax.results import Finding
from mptjax.solve.start import FARTHEST, spread_points
from mptjax.sources.dipole import Dipole

MOST = 0.5
"""A cause is named if it explains this share of the residuals beyond what chance would."""
CALIBRATED_READINGS, SOUGHT_FRAMES, TRIAL_POINTS = 30_000, 48, 1000
"""How many readings test the sensors' gains, and how many frames and places are tried for a second source."""
SECOND_SOURCE = "second source"


def likeliest_cause(scene: Scene, slow: bool) -> list[Finding]:
    """What to tell the user about the scene's residuals, which may be `slow`: shared between frames."""
    counted = np.flatnonzero(scene.dof > 0)
    if len(counted) < SOUGHT_FRAMES // 2:
        return []
    residual = np.divide(scene.residual, scene.weights, where=scene.weights > 0, out=0 * scene.residual)[counted]
    misfit = 100 * np.median(np.linalg.norm(residual, axis=1) / np.linalg.norm(scene.signal[counted], axis=1))
    size = f"the misfit is {misfit:.2g}% of the reading"
    if _explained_by_gains(_some(scene, counted, CALIBRATED_READINGS // scene.model.channels)) > MOST:
        return [Finding("calibration", f"{size}: calibrate the rig")]
    if _explained_by_a_dipole(_some(scene, counted, SOUGHT_FRAMES)) > MOST:
        return [Finding(SECOND_SOURCE, f"{size}, and looks like a second source: another magnet, or moving steel")]
    cause = "filtered noise, drift, or sensors that are not linear"
    return [
        Finding("slow error", f"{size}, and neighbouring frames share part of it ({cause}); the errors allow for that")
    ] * slow


def _some(scene: Scene, counted: np.ndarray, frames: int) -> Scene:
    chosen = counted[:: -(-len(counted) // max(frames, SOUGHT_FRAMES))]
    return scene._replace(
        **{name: value[chosen] for name, value in scene._asdict().items() if isinstance(value, np.ndarray)}
    )


def _beyond_chance(share: float, chance: float) -> float:
    return (share - chance) / max(1 - chance, 1e-9)


def _explained_by_gains(scene: Scene) -> float:
    """The share that a matrix of gains for each sensor would explain. A small shift of a sensor looks much the same."""
    model = scene.model
    own = model.slotted(scene.signal.T)
    columns = np.moveaxis(np.asarray(own), -1, 0).mT[:, np.repeat(np.arange(len(model.counts)), model.counts)]
    if (size := columns.shape[1] * columns.shape[2]) > min(MOST_UNKNOWNS, scene.dof.sum() / 2):
        return 0.0
    matrix, _, scores = scene.equations(columns, np.eye(model.channels))
    gain = scores @ np.linalg.solve(
        matrix + np.diag(1e-6 * np.diag(matrix) + 1e-9 * np.diag(matrix).mean() + 1e-30), scores
    )
    return _beyond_chance(gain / np.sum(scene.residual**2), size / scene.dof.sum())


def _explained_by_a_dipole(scene: Scene) -> float:
    """The typical share of a frame that the best of some trial dipoles would explain, beside the magnet."""
    model, fractions = scene.model, spread_points(TRIAL_POINTS)
    inside = model.volume.place(fractions.astype(model.dtype)) if model.volume else 2 * fractions - 1
    around = (2 * fractions - 1)[: TRIAL_POINTS // 4] * FARTHEST ** fractions[::-4, :1]
    points = np.concatenate([inside, around]).T
    responses = dataclasses.replace(model, source=Dipole()).read(np.concatenate([points, 1 + 0 * points])).by_moment
    responses = model.unslotted(np.moveaxis(np.asarray(responses), 0, -1)).transpose(1, 2, 0)

    def shares(residuals: np.ndarray, weights: np.ndarray, absorbed: np.ndarray) -> np.ndarray:
        rows = (responses * weights).reshape(-1, len(weights))
        rows = (rows - rows @ absorbed.T @ absorbed).reshape(responses.shape)
        normal, scores = rows @ rows.mT, rows @ residuals
        ridge = 1e-9 * np.trace(normal, axis1=1, axis2=2)[:, None, None] + 1e-30
        return np.sum(scores * np.linalg.solve(normal + ridge * np.eye(3), scores), 1).max(0) / np.sum(residuals**2, 0)

    # Residuals with random signs show what the best of so many trials explains by chance.
    signs = np.random.default_rng(0).choice([-1, 1], scene.residual.shape)
    both = np.stack([scene.residual, scene.unabsorbed(signs * scene.residual)], -1)
    return _beyond_chance(
        *np.median([shares(*frame) for frame in zip(both, scene.weights, scene.absorbed, strict=True)], 0)
    )
