"""Techniques that win back the accuracy that plain rounding loses."""
