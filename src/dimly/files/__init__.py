"""Tables and label exports in, result tables out."""
