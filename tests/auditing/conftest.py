from tests.runs import cli, job  # noqa: F401
