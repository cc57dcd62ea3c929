"""The side that runs inside the engine. This folder goes on its PYTHONPATH."""
