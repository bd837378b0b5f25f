"""What knows nothing of this project: downloads, whole-or-nothing files and progress lines."""
