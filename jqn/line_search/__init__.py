"""The line searches, the trust region, and the driver that evaluates their trial points."""
