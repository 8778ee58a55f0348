"""One small recording, which the tests save in every way."""

import contextlib
import dataclasses

import h5py
import numpy as np
import pandas as pd
import pytest

import mptjax as mpt
from tests.support import CUBE

RIG = CUBE.select([0, 1])
NAMES = list(RIG.channel_names)
TIMES, VALUES = np.arange(12) / 4, np.random.default_rng(0).normal(0, 20, (12, 6)).round(3)
TABLE = pd.DataFrame(VALUES, columns=NAMES).assign(t_s=TIMES)[["t_s", *NAMES]]
CLEAN = TABLE.to_csv(index=False)
NANO = TABLE.assign(**{name: 1e3 * TABLE[name] for name in NAMES})
SHUFFLED = [3, 0, 5, 1, 4, 2]
NO_UNIT = "the time names no unit, and is read as s"


def assert_is_the_recording(found, start=0, within=1e-6):
    np.testing.assert_allclose(found.times - start, TIMES, atol=within, rtol=0)
    np.testing.assert_allclose(found.readings, 1e-6 * VALUES, rtol=1e-12)


def noting(text):
    """Expect a warning with this text. Any other is an error."""
    return contextlib.nullcontext() if text is None else pytest.warns(UserWarning, match=text)


def rig_with(rig=RIG, **conventions):
    return rig.replace(conventions=dataclasses.replace(rig.conventions, **conventions))


def check(path, note=None, start=0, within=1e-6, rate=None, **conventions):
    with noting(note):
        assert_is_the_recording(mpt.load_recording(path, rig_with(**conventions), rate=rate), start, within)


def refused(path, message, **conventions):
    with pytest.raises(mpt.InputError, match=rf"{path.name}.*{message}"):
        mpt.load_recording(path, rig_with(**conventions))


def columns(table=TABLE, prefix=""):
    return {prefix + name: table[name].to_numpy() for name in table}


def hdf5(path, arrays, attributes=None):
    with h5py.File(path, "w") as file:
        file.update(arrays)
        for name, stated in (attributes or {}).items():
            file[name].attrs.update(stated)
    return path
