"""`Cells`, the feature families and their registry."""
