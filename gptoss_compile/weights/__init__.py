"""Loading, packing, rounding, placing and saving the weights."""
