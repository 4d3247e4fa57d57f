"""From a user's files to tokens."""
