import pytest
from trialhead.air.integrations.comet import CometLoggerCallback
from trialhead.tune.logger.aim import AimLoggerCallback


@pytest.mark.parametrize("callback", [CometLoggerCallback, AimLoggerCallback])
def test_an_unsupported_tracker_says_what_to_do_instead(callback):
    with pytest.raises(
        NotImplementedError, match=rf"{callback.__name__}.*subclass tune\.logger\.LoggerCallback"
    ):
        callback(tags=["a"])
