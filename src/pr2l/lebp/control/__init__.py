"""The binding policy, which executes a plan through exploration, navigation and manipulation."""
