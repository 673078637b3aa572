"""A *step* is a jitted function that calls `.backward()`, uses the `.grad` of a tensor from outside, or an optimizer.

Its backward is traced like any other ops. An optimizer's own `step` is not: it is *deferred*, and each replay calls it
for real. Those calls cut the trace into *stretches*, each of which becomes a program.
"""
