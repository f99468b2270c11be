"""Read votes from the exports of labelling tools and language models.

Each tool has a module, and `tools.py` lists them.
"""

from dimly.files.exports.export import Export
from dimly.files.exports.tools import FORMATS, read_votes

__all__ = ["FORMATS", "Export", "read_votes"]
