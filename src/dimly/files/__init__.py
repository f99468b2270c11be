"""Read tables and label exports, and write result tables."""

from dimly.files.exports import Export, read_votes
from dimly.files.options import ReadOptions
from dimly.files.readers import read_table
from dimly.files.table import Table
from dimly.files.tallies import Tallies, read_tallies

__all__ = ["Export", "ReadOptions", "Table", "Tallies", "read_table", "read_tallies", "read_votes"]
