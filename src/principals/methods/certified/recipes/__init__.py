"""For each kind of data: the parts of a scorer, its synthetic anomalies and its loss."""
