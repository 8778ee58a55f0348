"""The public estimators, which check input and put the numerical steps together."""
