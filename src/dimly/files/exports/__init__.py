"""Votes as labelling tools and language models export them. Each tool has a file, and `tools.py` lists them."""

from dimly.files.exports.export import Export
from dimly.files.exports.tools import FORMATS, read_votes

__all__ = ["FORMATS", "Export", "read_votes"]
