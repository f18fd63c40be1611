"""Runs on disk: a folder each, with one SQLite file and one writer. Listing them needs no numpy."""
