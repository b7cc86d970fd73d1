"""Linear models: M-estimates, quantiles, MM regression and grouped fits."""
