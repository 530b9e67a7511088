"""Published architectures. Module attributes have upstream's names, so that its weights load unchanged."""
