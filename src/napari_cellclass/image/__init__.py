"""Pixels: axes, spacing, channels, intensity scale, colour, filters and thresholds."""
