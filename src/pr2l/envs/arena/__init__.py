"""Small combat environments on ViZDoom, which need no GPU and no display."""
