"""The mechanisms that the automatic search builds for nodes of one number per row."""
