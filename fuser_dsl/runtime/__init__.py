"""Runs host programs: the kernel cache, the workspace, and the path of a warm call."""
