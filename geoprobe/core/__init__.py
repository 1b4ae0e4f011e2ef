"""What everything else builds on: errors, checks, devices, the subspace and the head."""
