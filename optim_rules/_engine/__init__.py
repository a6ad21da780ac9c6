"""Running a whole dense step, traced as it was written, at the cost of the rows that it reads."""
