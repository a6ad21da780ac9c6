"""The engine: from a dense step's jaxpr to a program that reads and writes only some rows.

`analysis` finds the families, `planning` decides, and `running` carries the plan out.
docs/architecture.md follows one step through them. These words come up throughout:

A **family** is a table with its optimizer's slots, and each of those arrays is a **member**. An
**entry** is an id with a row of values, as a lookup's gradient has for each id; entries **list**
their rows, and other rows are **absent**. An **inflow** is what one row gets from some entries:
their sum, or zero. On a mesh, a **spread** array has an equal part on each device.
"""
