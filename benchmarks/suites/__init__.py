"""One function per suite. Each takes `harness.Settings` and prints Markdown tables."""
