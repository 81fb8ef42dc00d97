"""From a float model to a packed artifact: calibration, rounding, coding."""
