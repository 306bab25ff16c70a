"""Built-in rewards, and the loading and guarding of a user's own."""
