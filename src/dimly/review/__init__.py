"""The local web page on which people check rows, and the server behind it."""
