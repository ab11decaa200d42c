"""From options and a model to a package."""
