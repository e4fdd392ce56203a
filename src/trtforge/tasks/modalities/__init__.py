"""How an image, a text or a sound becomes a model's inputs."""
