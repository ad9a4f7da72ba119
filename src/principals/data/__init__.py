"""Files to tensors; named sets and their protocols."""
