"""The Cell classifier panel, with one module per tab."""
