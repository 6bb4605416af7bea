"""Integer matrix products: int8 with scales, and exact ones for every integer type."""
