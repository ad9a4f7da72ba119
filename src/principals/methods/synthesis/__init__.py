"""Synthetic anomalies, drawn on good pictures a batch at a time."""
