from tests.support.commands import command  # noqa: F401
from tests.support.s3 import bucket  # noqa: F401
