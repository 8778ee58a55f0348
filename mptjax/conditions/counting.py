"""How many magnets a recording holds, when those that were asked for do not explain it."""

import dataclasses

import numpy as np

from mptjax._core.arrays import norm
from mptjax.conditions.sampling import Recordings, sample_frames
from mptjax.conditions.survey import Survey, Surveyor
from mptjax.results import Finding, Status
from mptjax.rig.rig import MAX_MAGNETS
from mptjax.solve.fit import fit_recordings
from mptjax.solve.several.layout import separated

SAMPLE = 64
BETTER = 0.5
"""The share of the misfit that more magnets may leave. Any further unknowns absorb a little of any error."""
SLIGHT = 0.02
"""A magnet with less than this share of the strongest one's strength only stands in for an error of the model."""


def magnets_shown(surveyor: Surveyor, readings: Recordings, before: Survey) -> Finding | None:
    """The finding, if more magnets explain one recording far better than they did in the survey `before`."""
    asked, most = surveyor.model.magnets, min(surveyor.model.most_magnets, MAX_MAGNETS)
    if most <= asked:
        return None
    model = dataclasses.replace(surveyor.model, magnets=most, strength=None, noise_known=False)
    sample = sample_frames(readings, min(SAMPLE, readings.shape[1]))[0]
    survey = Surveyor(model, surveyor.mode, SAMPLE).survey(sample)
    if not survey.misfit[0] < BETTER * before.misfit[0]:
        return None
    fits = separated(fit_recordings(model, survey.conditions(*sample.shape[1:]).observed(model, sample), SAMPLE))
    strength = np.where(fits.status & (Status.AMBIGUOUS | Status.OUTSIDE_VOLUME).value == 0, norm(fits.moment), np.nan)
    if (count := int(np.median((strength > SLIGHT * np.fmax.reduce(strength)).sum(0)))) <= asked:
        return None
    more = " or more" * bool(count == most and survey.model_error[0])
    return Finding("more magnets", f"the data suggest {count} magnets{more}: give --magnets {count} (magnets={count})")
