"""Reading rows of features, with their labels."""
