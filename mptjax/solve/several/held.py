"""One Gauss-Newton step of several magnets from given poses, at which some have their strengths held."""

from jaxtyping import Array

from mptjax._core.arrays import Numeric
from mptjax._core.lanes import Count, map_tiles, tile_size
from mptjax._runtime.blocks import frame_by_frame, map_blocks
from mptjax._runtime.kernels import Kernel
from mptjax.solve.frames import Observed, from_si, prepare
from mptjax.solve.model import Model
from mptjax.solve.newton import normal_equations, solved
from mptjax.solve.several.layout import joint_pose, separated
from mptjax.solve.several.verdict import judged
from mptjax.solve.verdict import Rows

BLOCK = 512


def stepped(model: Model, observed: Observed, position: Numeric, moment: Numeric, held: Numeric) -> Rows:
    """Each magnet's rows after the step. All else is (recordings × magnets, frames, ·), with NaN if absent."""
    held = held.reshape(-1, model.magnets, held.shape[1]).swapaxes(1, 2)
    rows = (observed, *joint_pose(position, moment, model.magnets), held)
    return separated(frame_by_frame(lambda part: map_blocks(_block, model, part, BLOCK), rows))


@Kernel
def _block(model: Model, rows: tuple[Observed, Array, Array, Array], count: Count) -> Rows:
    def tile(part: tuple[Observed, Array, Array, Array]) -> Rows:
        observed, position, moment, held = part
        frames = prepare(model, observed)
        pose, hold = from_si(model, frames, position, moment), held.T.ravel()
        holding = frames._replace(strength=frames.scale)
        solution = solved(holding, pose, normal_equations(model, holding, pose, hold), hold)
        return judged(model, frames, observed, solution, step=True)

    return map_tiles(tile, rows, tile_size(len(rows[1]), model.channels), count)
