"""The immutable values that every other layer works on: math, schedules and problems."""
