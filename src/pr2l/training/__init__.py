"""The Lightning machinery: base modules, the collector, buffers, the DDP strategy and callbacks."""
