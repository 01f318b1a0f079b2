"""The builder of host programs."""
