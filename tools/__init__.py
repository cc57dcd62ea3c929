"""What the Makefile calls. It is not part of the installed package."""
