from .equations import beta_step as beta_step
from .equations import misfit as misfit
from .equations import pair_average as pair_average
from .equations import planar_solution as planar_solution
from .equations import rotation as rotation
