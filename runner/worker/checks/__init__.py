"""The built-in checks. Each has a module named after it, or a package if it needs several modules."""
