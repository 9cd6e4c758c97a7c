"""Qt layout and signal connections over `layers`, which holds the logic without Qt."""
