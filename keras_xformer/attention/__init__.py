"""What a model attends to in a text: as arrays, as a picture, and as a page."""
