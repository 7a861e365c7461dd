"""Decides whether two mathematical answers are equal.

`notation` normalises the LaTeX, `structure` splits it into parts, and `equivalence` compares the parts, using
`numbers`, `units` and `symbolic`. Only `symbolic` and `equivalence` import SymPy.
"""
