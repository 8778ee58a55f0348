"""The closing summary of a tracked file."""

import dataclasses
from collections import Counter

import numpy as np

from mptjax._core.wording import in_units
from mptjax.pipelines.chunks import with_new_kinds
from mptjax.results import Finding, Poses, Status
from mptjax.rig.rig import Rig

ROWS_SHOWN = 8
UNFITTED = "a background field, such as Earth's, that these sensors cannot tell from the magnet's"
GIVE_EMPTY = "Record a few seconds without the magnet, and give that file with --empty"
CHANGED = "It is not in the rig's offsets: a magnet or steel nearby may have moved since those were measured"


def has_offsets(rig: Rig) -> bool:
    """Whether an empty recording or a calibration has already told the rig of the fields around it."""
    return bool(np.any(rig.offset))


@dataclasses.dataclass
class Summary:
    """Totals over the chunks of one recording. Medians come from a sample of each chunk."""

    frames: int = 0
    ok: int = 0
    unfitted: int = 0
    flags: Counter[str] = dataclasses.field(default_factory=Counter)
    samples: dict[str, list[np.ndarray]] = dataclasses.field(default_factory=dict)
    bad_time_rows: list[int] = dataclasses.field(default_factory=list)
    faults: dict[tuple[str, tuple[str, ...]], str] = dataclasses.field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    notes: list[str] = dataclasses.field(default_factory=list)
    offsets_known: bool = False
    magnets: list["Summary"] = dataclasses.field(default_factory=list)

    def add(self, result: Poses, rows: np.ndarray) -> None:
        """Count a chunk's `result`, whose frames came from these `rows` of the file."""
        magnets = result.each_magnet()
        self.frames, self.ok = self.frames + len(rows), self.ok + int(np.all([each.ok for each in magnets], 0).sum())
        self.unfitted += len(rows) * bool(result.unfitted_background)
        self.findings = with_new_kinds(self.findings, result.findings)
        self.flags.update(result.flag_counts())
        if len(magnets) > 1:
            self.magnets = self.magnets or [Summary() for _ in magnets]
            for summary, each in zip(self.magnets, magnets, strict=True):
                summary.add(each, rows)
        result = magnets[0]
        self.bad_time_rows += rows[result.status & Status.BAD_TIME.value > 0][: ROWS_SHOWN + 1].tolist()
        good = np.flatnonzero(result.ok)
        good = good[:: max(1, len(good) // 2000)]
        samples = {"strength": np.linalg.norm(result.moment[good], axis=-1)}
        if result.covariance is not None:
            samples["error"] = np.sqrt(np.einsum("nii->n", result.covariance[good, :3, :3]))
            if result.noise is not None and len(good):
                samples |= {"absolute": np.ravel(result.noise.absolute), "relative": np.ravel(result.noise.relative)}
        if result.background is not None:
            samples["background"] = np.asarray(result.background)[:: max(1, len(rows) // 100)]
        for name, values in samples.items():
            self.samples.setdefault(name, []).append(np.array(values))

    def lines(self) -> list[str]:
        """The summary as text."""
        found = {name: values for name, parts in self.samples.items() if len(values := np.concatenate(parts))}
        middle = {name: float(np.median(values)) for name, values in found.items()}
        lines = [f"frames: {self.frames:,}, of which {self.ok:,} ok" + " for all magnets" * bool(self.magnets)]
        lines.append("flags: " + (", ".join(f"{count:,} {name}" for name, count in self.flags.items()) or "none"))
        for number, each in enumerate(self.magnets, 1):
            own = [line.partition(": ")[2] for line in each.lines() if line.startswith(("fitted", "typical"))]
            lines.append(f"magnet {number}: " + ", ".join([f"{each.ok:,} ok", *own]))
        if "strength" in middle and not self.magnets:
            lines.append(f"fitted strength: {middle['strength']:.4g} A·m²")
            error = in_units(middle["error"], "m") + " (median standard error)" if "error" in middle else "not known"
            lines.append(f"typical error: {error}")
        if "absolute" in middle:
            lines.append(
                f"noise: {in_units(middle['absolute'], 'T')} and {100 * middle['relative']:.2g}% of the reading"
            )
        if "background" in found:
            mean, drift = np.linalg.norm(found["background"].mean(0)), np.ptp(found["background"], axis=0).max()
            lines.append(
                f"background: {in_units(float(mean), 'T')} removed"
                + (f", drifting by {in_units(drift, 'T')}" if drift else "")
            )
        lines += [f"found: {finding}" for finding in self.findings]
        if self.unfitted:
            advice = CHANGED if self.offsets_known else GIVE_EMPTY
            lines.append(f"note: {self.unfitted:,} frames are flagged for {UNFITTED}. {advice}")
        if rows := self.bad_time_rows:
            shown = ", ".join(map(str, rows[:ROWS_SHOWN])) + ", ..." * (len(rows) > ROWS_SHOWN)
            lines.append(f"missing, repeated or backward time in row {shown}")
        if self.flags["POOR_FIT"] > self.frames * max(len(self.magnets), 1) / 2:
            advice = "" if self.offsets_known else ", or give --empty"
            lines.append(f"most frames fit poorly: check the rig's units, axes, [noise] and [magnet]{advice}")
        return lines + [f"fault: {fault}" for fault in self.faults.values()] + [f"note: {note}" for note in self.notes]
