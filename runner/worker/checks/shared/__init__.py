"""Code that two or more checks use."""
