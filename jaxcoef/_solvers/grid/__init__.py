"""Any continuous kernel in one to three dimensions, projected on a grid of splines."""
