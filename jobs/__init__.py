"""The batch jobs. Each folder is one job and imports only itself and `shared`."""
