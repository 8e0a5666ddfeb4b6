"""The fitter, and what its passes share with the searches that call it."""
