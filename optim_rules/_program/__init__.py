"""Arithmetic on one row, traced into a form that every back end can run."""
