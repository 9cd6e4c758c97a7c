"""Outputs of a run: tables, labels, GeoJSON and the report."""
