"""The stored format of a state, and the migration from earlier versions."""
