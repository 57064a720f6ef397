"""How far the result of a healthy op may be from its float64 reference."""
