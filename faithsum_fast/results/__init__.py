"""Result records, and how they are shown."""
