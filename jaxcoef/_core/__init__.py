"""What every layer shares: input checks, numerical guards and users' functions."""
