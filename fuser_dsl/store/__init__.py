"""Tuned results: what is remembered, the formats that hold it, and their migrations."""
