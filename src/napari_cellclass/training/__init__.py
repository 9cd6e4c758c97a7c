"""Collection of training data from annotations, and model fitting."""
