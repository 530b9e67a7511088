"""Tools that score and search for prompts, plot representations, and measure encoder approximations."""
