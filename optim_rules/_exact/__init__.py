"""Exact mode: the result of dense training at the cost of the rows touched."""
