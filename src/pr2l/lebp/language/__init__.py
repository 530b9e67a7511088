"""Plans, their text format, and the language model that predicts them from instructions."""
