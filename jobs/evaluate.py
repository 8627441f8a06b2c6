"""`python -m jobs.evaluate CONFIG` is `policyloop evaluate CONFIG`."""

from jobs.cli import main

if __name__ == "__main__":
    main("evaluate")
