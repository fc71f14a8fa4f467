"""Every numerical path, run on this machine and compared with NumPy in float64."""
