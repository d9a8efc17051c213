"""The direction methods: each turns a gradient into a search direction."""
