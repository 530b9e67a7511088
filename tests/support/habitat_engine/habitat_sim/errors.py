class InvalidAttachedObject(RuntimeError):
    pass


class GreedyFollowerError(RuntimeError):
    pass
