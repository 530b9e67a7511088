"""Procedurally generated homes for navigation and household tasks, rendered in software by Panda3D."""
