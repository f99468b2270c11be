"""The job file, the rows and sources that it names, and the files that a run writes."""
