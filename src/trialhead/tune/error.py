from trialhead._model.errors import TuneError

__all__ = ["TuneError"]
