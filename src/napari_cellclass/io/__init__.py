"""File formats, and nothing else."""
