"""The MX formats, and ragged matrix products for mixtures of experts."""
