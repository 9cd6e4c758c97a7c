"""Specimen-level results from classified cells: an ANA call, counts or a centroblast grade."""
