"""Training of the nucleus finder. Run ``python -m nucleus_finder --help`` in ``scripts/``."""
