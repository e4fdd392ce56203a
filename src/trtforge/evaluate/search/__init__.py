"""Finding which layers lose accuracy, and which settings gain speed."""
