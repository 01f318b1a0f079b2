"""The answers to questions about a value: its axes, the op that made it, and its text."""
