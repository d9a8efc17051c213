"""The objective, and the box that bounds and an L1 term define."""
