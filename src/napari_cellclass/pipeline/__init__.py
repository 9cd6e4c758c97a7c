"""The analysis pipeline from an image to a measurement, tiled or untiled."""
