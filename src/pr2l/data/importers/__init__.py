"""Converters from other formats to trajectory stores."""
