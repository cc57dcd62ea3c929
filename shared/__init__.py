"""What the jobs have in common. Importing the package itself loads nothing heavy."""
