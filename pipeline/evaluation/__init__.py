"""Off-policy evaluation: fitted models, pages, estimators, intervals and the verdict."""
