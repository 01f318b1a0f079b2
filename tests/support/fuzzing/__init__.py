"""Random fusions under random schedules. Each is refused, or gives PyTorch's answer.

Everything drawn is a line of Python that uses the public interface, so a failure prints as a
script, and shrinks by dropping lines.
"""
