"""What every other package builds on: errors, tensors, parameters and stored records."""
