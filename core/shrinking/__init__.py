"""Makes a trained policy smaller, by 8-bit weights or a narrower network, and measures what that costs."""
