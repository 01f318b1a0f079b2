"""From a problem to a host program: segments, their schedules, layouts and lifetimes."""
