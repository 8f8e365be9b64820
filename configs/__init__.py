"""Example sweeps and their inputs."""
