"""Linear models and curves, with any loss: M-estimates, quantiles, GLMs, the lasso and MM.

A fit of `n` rows and `p` columns has `k = p + 1` coefficients, the intercept first. It passes
through these stages, one module each:

    arguments, labels, data   check the options and the rows on the host, and centre them
    small                     the one padded shape that all small tables share
    design                    standardise the problem for the solver
    objective                 the loss as the solver sees it, and the update of the robust scale
    newton, solver            one Newton step, and the loop of steps
    long_tables               a start from a sample, and a kink's last steps on its nearest rows
    derivatives, inference    implicit derivatives of the solution, and its covariance
    results                   goodness of fit, and the return to the user's units
    summary, model            the fitted model and its report, with `diagnostics` for outliers

`fit` joins the stages into `fit_linear`. `path`, `groups`, `mm` and `curves` hold the other
fitters, which reuse them. `sparse` gives a sparse table the products that the solver needs.
"""
