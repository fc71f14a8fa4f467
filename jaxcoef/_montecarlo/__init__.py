"""The compiled core: from a key to errors."""
