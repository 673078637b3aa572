"""pipeline: run a loop over microbatches so that the stages work at the same time.

`microbatch.py` traces one, forward and backward. `draws.py` and `hoisting.py` take out of its graph what must run in
the loop's order, and what need run only once a step. `tasks.py` cuts the rest by stage, `step.py` puts the programs
together with a list from `schedules.py`, and `running.py` goes through that list.
"""
