"""The page at /ui, and pages on other origins, in headless Chromium."""
