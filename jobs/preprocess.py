"""`python -m jobs.preprocess CONFIG` is `policyloop preprocess CONFIG`."""

from jobs.cli import main

if __name__ == "__main__":
    main("preprocess")
