"""Each operation as a plain reference, and fast back ends with its signature."""
