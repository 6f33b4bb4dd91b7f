from trialhead._result import Result

__all__ = ["Result"]
