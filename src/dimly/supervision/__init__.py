"""What the user knows about the labels, checked and held as immutable sources."""
