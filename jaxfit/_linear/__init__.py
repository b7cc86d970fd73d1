"""Linear models and curves, with any loss: M-estimates, quantiles, GLMs, the lasso and MM.

A fit of `n` rows and `p` columns has `k = p + 1` coefficients, the intercept first. It passes
through these stages:

    arguments, labels, data   check the options and the rows on the host, and centre them
    standardise, design       remove the units from the problem
    absorption, levels        add any fixed effects
    objective                 the loss as the solver sees it, and the update of the robust scale
    newton, solver            one Newton step, and the loop of steps
    long_tables, iterative    shortcuts for long tables, and for penalised sparse ones
    derivatives               implicit derivatives of the solution
    inference, clusters       its covariance
    results, faults           the return to the user's units, and the warnings
    model, estimate           the fitted model, which the other modules serve

`fit` joins the stages into `fit_linear`. The `joint` modules adapt them to a loss of several
outputs. `path`, `groups`, `mm` and `curves` hold the other fitters, which reuse them. `sparse`
gives a sparse table the products that the solver needs.
"""
