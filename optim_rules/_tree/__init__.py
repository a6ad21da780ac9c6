"""Parameter trees: paths, selection and checks."""
