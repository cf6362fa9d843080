"""Items: what a template makes, in files, in links and on pages."""
