"""Domain-independent utilities: array types, JIT compilation, threading and progress."""
