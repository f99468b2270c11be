"""The local page on which a person answers rows."""
