"""Asking any model the rows' questions, and scoring its answers."""
