"""`python -m jobs.promote CONFIG` is `policyloop promote CONFIG`."""

from jobs.cli import main

if __name__ == "__main__":
    main("promote")
