"""Whether a run will work and fit, found out before the machine is rented."""
