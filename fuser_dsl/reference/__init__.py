"""What every kernel must agree with: the math run op by op in PyTorch, and how close is right."""

from fuser_dsl.reference.evaluator import evaluate

__all__ = ["evaluate"]
