"""ALFRED's household tasks: object types, data files, rules and AI2-THOR. All modules run on Python 3.9."""
