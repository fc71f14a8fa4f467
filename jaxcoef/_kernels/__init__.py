"""The kernel families, their algebra and Gram matrices."""
