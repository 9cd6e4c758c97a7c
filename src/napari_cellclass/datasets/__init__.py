"""Discovery of the images, masks and annotations in a table or a directory."""
