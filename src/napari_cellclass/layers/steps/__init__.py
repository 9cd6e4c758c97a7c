"""The public layer operations, which both the console and the widgets call."""
