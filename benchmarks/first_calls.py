"""A new process's first `track`, with an empty cache and a full one: `python -m benchmarks.first_calls [CHECKOUT]`.

Times include the imports. Set MEASURED to the folder of the measured runs to time the command on one.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import mptjax as mpt
from benchmarks.common import announce, header, process, row

SCRIPT = """
import sys, numpy as np, mptjax as mpt
data = np.load(sys.argv[1])
mpt.track(mpt.Rig.triaxial(data["sensors"], volume=mpt.Box([0] * 3, [0.1] * 3)), data["readings"], data["times"])
"""


def runs(checkout, *arguments):
    """The seconds of the first process, and the least of three more."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
        environment |= {"PYTHONPATH": str(Path(checkout).resolve()), "XDG_CACHE_HOME": cache}
        times = [process("-P", *map(str, arguments), environment=environment)[0]]
        while len(times) < 4 and (len(times) == 1 or times[-1] < times[0] / 2):
            times.append(process("-P", *map(str, arguments), environment=environment)[0])
    return times[0], min(times[1:])


def main(other=None):
    announce()
    header("seconds", "empty cache", "next process", *("the other's, empty", "next") * bool(other))
    checkouts = [Path(__file__).parents[1]] + [other] * bool(other)
    with tempfile.TemporaryDirectory() as name:
        for scenario in ("cube", "paper"):
            setup, path = mpt.scenario(scenario), Path(name) / "run.npz"
            truth = setup.simulate(2000, seed=2027)
            np.savez(path, sensors=setup.rig.positions, readings=truth.readings, times=truth.times)
            row(f"`track`, `{scenario}`", *(time for each in checkouts for time in runs(each, "-c", SCRIPT, path)))
        if folder := os.environ.get("MEASURED"):
            words = ("track", f"{folder}/run1.csv", "--rig", f"{folder}/rig.toml", "-o", f"{name}/track.csv")
            row(
                "`mptjax track`, 63 frames",
                *(time for each in checkouts for time in runs(each, "-m", "mptjax", *words)),
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
