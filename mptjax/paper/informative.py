"""The average of each frame's most informative pairs, at a cost in proportion to the number of sensors.

Each sensor pairs with two better ones. A pair fixes some directions far better than others, so its pose
counts by its information matrix, and a few pairs then do as well as all of them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mptjax._core.arrays import TINY, normalised
from mptjax._core.lanes import diagonal, identity, quadratic, sweep, total
from mptjax._core.ranking import pick
from mptjax.paper.one_pair import MOST_BEYOND, STEPS, WILD, Average, credit, explains, finished, misfit, restricted
from mptjax.rig.instrument import ANYWHERE
from mptjax.solve.frames import Frames
from mptjax.solve.model import Model
from mptjax.solve.newton import Poses, descend, normal_equations
from mptjax.solve.search import has_rival
from mptjax.solve.verdict import RIVAL, outside
from mptjax.sparse.pair import likeliest_starts

CHOICE = 8
"""How many sensors each one chooses its partners from."""
LEADS = 8
"""The most pairs whose roots are tried, in case the best are singular or hold a faulty sensor."""
ROUNDS = 3
"""How often the pairs are weighed against their average."""

Pairs = Int[Array, "pairs 2 lanes"]


def informative_average(model: Model, frames: Frames) -> Average:
    """The average pose of a tile of frames."""
    fixed = lax.stop_gradient((model, frames))
    ranked, merit = _ranking(*fixed)
    lead, ambiguous = _lead(*fixed, ranked, merit)
    pairs, counted = _best_pairs(fixed[0], lead, ranked, merit)

    def solve(chosen: tuple[Array, Array]) -> tuple[Array, Array]:
        two, their = restricted(model, frames, chosen[0])
        pose, _ = descend(*lax.stop_gradient((two, their)), lead, STEPS[lead.dtype.name])
        pose = finished(two, their, pose)
        information = normal_equations(two, their, pose)[:-1, :-1]
        # Only its shape counts. Its size would favour a pose that has strayed towards a sensor.
        return pose, chosen[1] * information / (total(diagonal(information)[:3]) + TINY**0.5)

    poses, information = lax.map(solve, (pairs, counted))
    return Average(_combined(model, frames, lead, poses, information, counted[0]), counted[0], ambiguous)


def _ranking(model: Model, frames: Frames) -> tuple[Int[Array, "ranks lanes"], Float[Array, "ranks lanes"]]:
    """Each frame's three-axis sensors, the best first, and their merit, which is zero if a channel is missing."""
    triaxial = np.equal(model.counts, 3)
    whole = triaxial[:, None] & total(frames.weights > 0, jnp.logical_and)
    # A sensor's information on the position is (signal / noise)² / r², and its field falls as 1 / r³.
    merit = total((frames.values * frames.weights) ** 2) * jnp.cbrt(total(frames.values**2))
    merit, ranked = lax.top_k(jnp.where(whole, merit + TINY, 0).T, model.counts.count(3))
    return ranked.T, merit.T


def _best_pairs(model: Model, lead: Poses, ranked: Array, merit: Array) -> tuple[Pairs, Bool[Array, "pairs lanes"]]:
    """Each sensor with its two best partners among those ranked above it, and whether each pair has all its channels.

    A pair tells most if both its sensors are good, and see the magnet from different sides.
    """
    sight = normalised(jnp.asarray(model.sensors)[:, 0, :, 0][:, ranked] - lead[:3, None])
    own = np.arange(1, len(ranked))
    # The window moves down the ranks, so that no sensor's noise is in a large share of the pairs.
    others = np.maximum(own - CHOICE, 0) + np.arange(min(CHOICE, len(own)))[:, None]
    parallax = total((sight[:, others] - sight[:, None, 1:]) ** 2)
    worth = jnp.where((others < own)[..., None], parallax * merit[others] / (merit[others] + merit[1:] + TINY), -1)
    best = pick(ranked[others], -worth)
    second = pick(ranked[others], jnp.where(ranked[others] == best, 2, -worth))
    pairs = jnp.stack([jnp.concatenate([best, second[1:]]), jnp.concatenate([ranked[1:], ranked[2:]])], 1)
    return pairs, jnp.concatenate([merit[1:], merit[2:]]) > 0


def _lead(model: Model, frames: Frames, ranked: Array, merit: Array) -> tuple[Poses, Array]:
    """The root that suits the whole rig, which shows every pair its own, and whether it has a rival."""
    places = np.array([(best, rank) for rank in range(1, len(ranked)) for best in range(min(rank, 2))][:LEADS])
    pairs, counted = ranked[places], merit[places[:, 1]] > 0
    # A root has the error of two sensors only. True weights would hold that against it more than being the wrong one.
    signal, evened = (total(total((frames.values * weights) ** 2)) for weights in (frames.weights, frames.even))
    even = frames._replace(weights=frames.even * jnp.sqrt(signal / (evened + TINY)))
    unknown = jnp.eye(3, dtype=frames.scale.dtype)[..., None] / jnp.finfo(frames.scale.dtype).eps

    def against(pose: Poses) -> Array:
        beyond = jnp.minimum(outside(model, pose[:3], unknown), MOST_BEYOND)
        return misfit(model, even, pose) * (1 + beyond) + jnp.minimum(beyond, 2 * RIVAL)

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        index, lead, least, ambiguous, sure = state
        two, their = restricted(model, frames, pairs[index])
        roots = likeliest_starts(two, their)
        cost = jax.vmap(against, 1)(roots)
        best, lowest = pick((roots, cost), cost)
        rival = has_rival(roots, cost, best, normal_equations(two, their, best))
        better = counted[index] & ~sure & (lowest < least)
        lead, least = jnp.where(better, best, lead), jnp.where(better, lowest, least)
        ambiguous = jnp.where(better, rival, ambiguous)
        sure |= explains(model, frames, lead) & ~ambiguous & (outside(model, lead[:3], unknown) < 1)
        return index + 1, lead, least, ambiguous, sure

    zeros = jnp.zeros((model.unknowns, len(frames.scale)), frames.scale.dtype)
    start: tuple[Array, ...] = (jnp.int32(0), zeros + ANYWHERE, zeros[0] + jnp.inf, zeros[0] > 0, ~counted[0])
    _, lead, _, ambiguous, _ = lax.while_loop(lambda s: (s[0] < len(pairs)) & ~s[-1].all(), attempt, start)
    return lead, ambiguous


def _combined(
    model: Model,
    frames: Frames,
    lead: Poses,
    poses: Float[Array, "pairs pose lanes"],
    information: Float[Array, "pairs pose pose lanes"],
    usable: Array,
) -> Poses:
    """The mean of `poses`, each weighted by its `information` and by how well it explains all the channels.

    That chi-square is expanded about the mean so far, so that no pair has to visit every sensor.
    """

    def weigh(centre: Array, _: None) -> tuple[Array, None]:
        normal = normal_equations(model, frames, centre)

        def add(sums: tuple[Array, Array], pair: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
            apart = pair[0] - centre
            chi_square = quadratic(normal, jnp.pad(-apart, ((0, 1), (0, 0)), constant_values=1))
            weighted = pair[1] * credit(frames, jnp.clip(chi_square, 0, WILD))
            return (sums[0] + weighted, sums[1] + total(weighted * apart[:, None])), None

        empty = (~usable * identity(len(lead), normal), jnp.zeros_like(centre))
        (matrix, pull), _ = lax.scan(add, empty, (poses, information))
        size = lax.stop_gradient(total(diagonal(matrix)))
        return centre - total(sweep(matrix / size, len(lead)) * (pull / size)[:, None]), None

    return lax.scan(weigh, lead, length=ROUNDS)[0]
