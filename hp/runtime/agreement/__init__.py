"""Checks that the ranks of a job agree."""
