"""GEMMs: exact integer and scaled int8, and grouped ones with 16-bit or MX operands."""
