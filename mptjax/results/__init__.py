"""What the solvers return."""

from mptjax.results.poses import COLUMNS, LATER_COLUMNS, Fit, Poses, Track
from mptjax.results.status import STATUS_NAMES, Fault, Finding, Status, flag

__all__ = ["COLUMNS", "LATER_COLUMNS", "STATUS_NAMES", "Fault", "Finding", "Fit", "Poses", "Status", "Track", "flag"]
