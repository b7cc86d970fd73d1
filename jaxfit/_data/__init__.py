"""From the user's arguments to the arrays that a compiled fit works on.

`dataset` is the entry point for fitters. The other modules are its stages:

- Reading: `arrays`, `frames`, `sparse`, `targets` and `weights` each read one kind of argument, and
  `spelling` matches labels that were typed in different ways.
- Checking: `checks` refuses bad values, and `precision` keeps the digits of 64-bit input.
- Preparing: `rows` pads and places the rows, and `samples` takes quantiles of long columns.
- Binning, for trees: `bins` defines the bins, `binning` finds them for a table in memory, and
  `binned_table` finds them for a table that arrives in blocks.
"""
