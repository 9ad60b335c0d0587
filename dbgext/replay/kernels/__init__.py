"""Plain NumPy kernels that the backends share. Floats come and go as float64."""
