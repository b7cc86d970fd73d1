"""What every fitter shares: pytrees, input checks, statuses and numerical kernels."""
