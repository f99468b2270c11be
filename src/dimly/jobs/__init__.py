"""Read a job file, load the rows and sources that it names, and fit them. This package writes no files."""
