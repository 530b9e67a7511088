from habitat_sim import create_placeholder as __getattr__  # noqa: F401
