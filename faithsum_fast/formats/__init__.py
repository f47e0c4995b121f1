"""Finds out what a file holds, and takes the text out of documents. A library is imported when its format is met."""
