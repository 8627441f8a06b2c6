"""`python -m jobs.train CONFIG` is `policyloop train CONFIG`."""

from jobs.cli import main

if __name__ == "__main__":
    main("train")
