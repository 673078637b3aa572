"""Choosing a plan.

`trials.py` explains a function under one. `colours.py` finds the dims that must be split together, and `ways.py` what
one axis can do with them. `candidates.py` deals those out to a mesh's axes, `estimates.py` ranks the results cheaply,
and `search.py` gives a trial to those that may win.
"""
