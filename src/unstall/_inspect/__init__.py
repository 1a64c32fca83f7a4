"""All looking into the user's objects and code: what they hold, and whether they have changed."""
