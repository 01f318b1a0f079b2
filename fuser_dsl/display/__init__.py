"""Schedules, plans and timings as text, graphs and notebook views."""
