"""What lets MkDocs show pages that are written for GitHub's Markdown."""

import re


def on_page_markdown(markdown, **_):
    """MkDocs ends a table only at a blank line, and not at the comment that follows it."""
    return re.sub(r"^<!-- /?\w+ -->$", "", markdown, flags=re.MULTILINE)


def on_page_content(html, **_):
    """In a table GitHub needs a bar escaped even within code, where MkDocs would show the backslash."""
    return html.replace("\\|", "|")
