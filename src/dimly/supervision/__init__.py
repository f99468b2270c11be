"""What the user knows about the labels, validated and held as immutable sources of evidence."""
