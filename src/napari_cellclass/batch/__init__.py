"""Batch processing of many images, or of one large image in tiles."""
