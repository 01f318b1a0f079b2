"""nvFuser's free-standing classes and functions. Nothing below imports them."""
