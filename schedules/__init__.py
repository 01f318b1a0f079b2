"""The built-in schedulers. Each is an ordinary user of the primitives."""
