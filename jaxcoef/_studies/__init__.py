"""Host-side drivers and their results."""
