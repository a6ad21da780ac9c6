"""`python -m optim_rules.demo`."""

from optim_rules.demo import main

if __name__ == "__main__":
    main()
