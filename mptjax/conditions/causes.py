"""The likeliest cause of a misfit that no fitted term explains."""

import dataclasses

import numpy as np

from mptjax.conditions.scene import MOST_UNKNOWNS, SEPARABLE, Scene
from mptjax.results import Finding
from mptjax.solve.start import FARTHEST, spread_points
from mptjax.sources.dipole import Dipole

MOST = 0.5
"""A cause is named if it explains this share of the misfit beyond what chance would."""
VISIBLE, PLAINLY = 0.02, 0.15
"""The least share of all the residuals, noise included, that gains and that a second source must explain."""
SOUGHT_FRAMES, TRIAL_POINTS = 48, 1000
"""How many frames and places are tried for a second source."""
SECOND_SOURCE = "second source"
NOT_A_MAGNET = Finding("unexplained", "no magnet on this rig gives such readings: check the order of the columns")


def likeliest_cause(scene: Scene, slow: bool) -> list[Finding]:
    """What to tell the user about the scene's residuals, which may be `slow`: shared between frames."""
    counted = np.flatnonzero(scene.dof > 0)
    if len(counted) < SOUGHT_FRAMES // 2:
        return []
    size, needed = (
        f"the misfit is {float(f'{100 * misfit_of(scene, slow):.2g}'):g}% of the reading",
        max(MOST * _share(scene, slow), VISIBLE),
    )
    chance = min(_gain_count(scene) / scene.dof.sum(), 1)
    if (
        _beyond_chance(1 - np.sum(scene.less(gain_errors(scene)).residual ** 2) / np.sum(scene.residual**2), chance)
        > needed
    ):
        return [Finding("calibration", f"{size}: calibrate the rig, with poses like these")]
    if _explained_by_a_dipole(_some(scene, counted)) > max(needed, PLAINLY):
        return [Finding(SECOND_SOURCE, f"{size}, and looks like a second source: another magnet, or moving steel")]
    text = "neighbouring frames share an error, as from filtered noise or drifting gains; the errors allow for it"
    return [Finding("slow error", text)] * slow


def misfit_of(scene: Scene, slow: bool) -> float:
    """The typical share of a frame's reading that is left over, less the noise if that can be told apart."""
    counted = scene.dof > 0
    residual = np.divide(scene.residual, scene.weights, where=scene.weights > 0, out=0 * scene.residual)[counted]
    shares = np.linalg.norm(residual, axis=1) / np.linalg.norm(scene.signal[counted], axis=1)
    return float(np.median(shares) * _share(scene, slow) ** 0.5)


def _share(scene: Scene, slow: bool) -> float:
    return min(1.0, scene.structured / np.sum(scene.residual**2)) if slow else 1.0


def _some(scene: Scene, counted: np.ndarray) -> Scene:
    chosen = counted[:: -(-len(counted) // SOUGHT_FRAMES)]
    return scene._replace(
        **{name: value[chosen] for name, value in scene._asdict().items() if isinstance(value, np.ndarray)}
    )


def _beyond_chance(share: float, chance: float) -> float:
    return (share - chance) / max(1 - chance, 1e-9)


def _gain_count(scene: Scene) -> int:
    return scene.model.channels * max(scene.model.counts)


def gain_errors(scene: Scene) -> np.ndarray:
    """What a matrix of gains for each sensor would add (µT), if fitted. A sensor's shift looks much the same."""
    model = scene.model
    if _gain_count(scene) > min(MOST_UNKNOWNS, scene.dof.sum() / 2):
        return 0 * scene.signal
    columns = np.asarray(model.slotted(scene.signal.T)).T[:, np.repeat(np.arange(len(model.counts)), model.counts)]
    matrix, _, scores = scene.equations(columns, np.eye(model.channels))
    ridge = SEPARABLE * (np.diag(matrix) + SEPARABLE * np.diag(matrix).mean()) + 1e-30
    return np.einsum(
        "fct,tc->fc", columns, np.linalg.solve(matrix + np.diag(ridge), scores).reshape(-1, model.channels)
    )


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
