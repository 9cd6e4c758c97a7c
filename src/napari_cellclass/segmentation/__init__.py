"""Segmentation of crops, fields and volumes, label editing, and segmentation metrics."""
