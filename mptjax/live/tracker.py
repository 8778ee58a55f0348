"""`Tracker`: the live step, compiled once, with its state kept between calls."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mptjax._core.arrays import as_precision
from mptjax._core.errors import InputError
from mptjax._runtime import traces
from mptjax._runtime.threads import in_parallel
from mptjax.conditions.clock import When, as_seconds
from mptjax.conditions.conditions import Conditions
from mptjax.conditions.faults.naming import FAR_OFF
from mptjax.live.block import BLOCK, WIDTH, flat, layout_of, live_block, unflattened, unpacked
from mptjax.live.sighting import Beliefs
from mptjax.live.step import Setup, State, step
from mptjax.results import Fault, Track
from mptjax.rig.instrument import MICROTESLA
from mptjax.rig.noise import Noise
from mptjax.rig.rig import Rig, checked_readings, with_magnets
from mptjax.sparse.pair import solver_model

WORSE = 6.0
"""A channel is named if its squared residual is this many times the typical one's, and more than its noise."""


class Tracker:
    """Follows magnets as their readings arrive. No frame's result depends on a later one.

    It needs no start, and learns the noise, the strengths and a uniform background. A number of `magnets` replaces the
    rig's. The `conditions` of an earlier recording on this rig give it their steady offsets and the magnet's shape.
    `start` is the state before any frame.
    """

    def __init__(self, rig: Rig, *, magnets: int | None = None, conditions: Conditions | None = None) -> None:
        self.rig = rig = with_magnets(rig, magnets)
        rig = rig if conditions is None else _cured(rig, conditions)
        model = solver_model(rig.replace(moment=None), np.dtype(jax.dtypes.canonicalize_dtype(float)))
        blank = as_precision(Beliefs.blank(model, rig.background != "none"), model.dtype)
        self._setup = Setup(dataclasses.replace(model, noise_known=False), model.stated * model.noise_known, blank)
        self._setup = jax.tree.map(np.asarray, self._setup)
        self.start = State.blank(self._setup)
        packed, frames = flat(self.start), np.zeros((BLOCK, rig.channels + 1), model.dtype)
        self._input = np.concatenate([packed, [0], frames.ravel(), flat(self._setup)], dtype=model.dtype)
        self._size, self._time, self._channels = len(packed), math.nan, rig.channels
        self._frames = self._input[self._size + 1 :][: frames.size].reshape(frames.shape)

    @property
    def state(self) -> State:
        """The state after the frames that `update` has had."""
        return unflattened(self._input, layout_of(self.start))

    def step(self, state: State, frame: tuple[Any, Any]) -> tuple[State, Track]:
        """The pure step, for `lax.scan`. A `frame` is its readings (T) and the seconds since the last.

        The result's `times` are those seconds, and any magnets' axis comes after the one that a scan adds.
        """
        dtype = self._setup.model.dtype
        readings, interval = jnp.asarray(checked_readings(self.rig, frame[0]), dtype), jnp.asarray(frame[1], dtype)
        if readings.ndim != 1 or interval.ndim:
            raise InputError(
                f"a step takes one frame and one interval, got shapes {readings.shape} and {interval.shape}"
            )
        state, latest, _ = step(
            jax.tree.map(jnp.asarray, self._setup), jax.tree.map(jnp.asarray, state), readings, interval
        )
        fields = latest if self.rig.magnets else jax.tree.map(lambda a: a[0], latest)
        return state, Track(times=interval, **fields._asdict())

    def update(self, readings: Any, times: Any) -> Track:
        """The track of the next frames of `readings` (frames, channels), in T, taken at `times` (s)."""
        usual = type(readings) is type(times) is np.ndarray and readings.dtype.kind == times.dtype.kind == "f"
        if not (usual and times.ndim == 1 and readings.shape == (len(times) or -1, self._channels)):
            readings, times = self._checked(readings, times)
        intervals, given, size, (plain, careful) = [], self._input, self._size, self._kernels
        for time in times.tolist():
            intervals.append(time - self._time)
            self._time = time if math.isfinite(time) else self._time
        magnets, frames, done, run = self.rig.magnets, self._frames, 0, plain
        found = np.empty((len(times), magnets or 1, WIDTH), given.dtype)
        while done < len(times):
            given[size] = count = min(len(times) - done, BLOCK) if run is plain else 1
            frames[:count, 0], frames[:count, 1:] = intervals[done : done + count], readings[done : done + count]
            output = np.asarray(run(given))
            given[:size], taken = output[:size], int(output[size])
            found[done : done + taken] = output[size + 1 :].reshape(BLOCK, -1, WIDTH)[:taken]
            done, run = done + taken, plain if taken == count else careful
        *fields, background = unpacked(found.swapaxes(0, 1) if magnets else found[:, 0])
        return Track(*fields[:6], times.copy(), *fields[6:], background=background, magnets=magnets)  # type: ignore[call-arg]

    def prepare(self) -> None:
        """Compile now, which the first `update` would otherwise do."""
        assert self._kernels

    @property
    def rate(self) -> float:
        """The recent frames a second; NaN before the second frame."""
        return 1 / (float(self.state.intake.tick) or math.nan)

    @property
    def noise(self) -> Noise:
        """The noise that has been learnt so far."""
        errors = self.state.errors
        return Noise(MICROTESLA * np.sqrt(errors.absolute), np.sqrt(errors.relative))

    @property
    def faults(self) -> tuple[Fault, ...]:
        """The channels that are now missing, dead or stuck, and so left out, or that fit far worse than the rest."""
        intake, _, errors, *_ = self.state
        misfit = self._setup.model.unslotted(errors.misfit.reshape(-1, self.rig.sensors))
        kinds = np.select(
            [
                np.isnan(intake.last),
                intake.stuck & (intake.last == 0),
                intake.stuck,
                misfit > max(WORSE * np.median(misfit), 1),
            ],
            ["missing", "dead", "stuck", FAR_OFF],
            "",
        )
        return tuple(
            Fault(str(kind), (name,)) for kind, name in zip(kinds, self.rig.channel_names, strict=True) if kind
        )

    def _checked(self, readings: Any, times: Any) -> tuple[np.ndarray, np.ndarray]:
        readings, times = np.atleast_2d(checked_readings(self.rig, readings)), np.atleast_1d(as_seconds(times))
        if readings.ndim != 2 or times.shape != readings.shape[:1]:
            raise InputError(
                f"expected readings (frames, channels) and times (frames,), got {readings.shape} and {times.shape}"
            )
        return readings, times

    @functools.cached_property
    def _kernels(self) -> list[Any]:
        """That for plain frames is kept small, because a call's cost grows with its kernel's size."""
        return in_parallel(
            lambda careful: traces.loaded(live_block, self._input, layout=layout_of(self._setup), careful=careful),
            (False, True),
        )


def _cured(rig: Rig, conditions: Conditions) -> Rig:
    if not isinstance(conditions, Conditions) or conditions.strength.ndim or conditions.channels != rig.channels:
        raise InputError("conditions must come from mptjax.estimate_conditions, for one recording on this rig")
    model, one = (
        solver_model(rig, conditions.strength.dtype),
        conditions.for_readings((conditions.frames, rig.channels)),
    )
    offset = sum(term.readings(model, When.any())[0, 0] for term in one.disturbances if term.is_steady)
    return rig.replace(offset=rig.offset + offset, source=conditions.source or rig.source)
