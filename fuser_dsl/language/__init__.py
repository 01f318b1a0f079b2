"""What users write: tensors, scalars, ops, index notation and the scheduling methods."""
