"""What was fused, and whether it is right."""
