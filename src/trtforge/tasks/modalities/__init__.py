"""How an image, a text or an audio clip becomes a model's inputs."""
