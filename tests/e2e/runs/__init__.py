"""The runs that can be named on the command line."""
