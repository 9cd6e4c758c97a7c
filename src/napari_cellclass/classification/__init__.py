"""Classifiers, calibration, novelty, cross-validation and active learning."""
