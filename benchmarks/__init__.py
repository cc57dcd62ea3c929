"""The comparisons with peers that docs/performance.md reports."""
