"""The choices that are made by fitting several times: tuning, outlier screens and intervals.

Each module takes a `Dataset` on the host and calls the ordinary fitters. The estimators in
`jaxfit.sklearn` are built on this package, which itself never imports scikit-learn.
"""
