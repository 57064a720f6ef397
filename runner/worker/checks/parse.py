from runner.accelerators import describe_accelerator
from runner.core.contract import Context, Values, check


@check("parse")
def parse(ctx: Context, *, accelerator: str, catalog: str) -> Values:
    """Returns the configuration that an accelerator's name stands for. The entry's `expect` or `raises` judges it."""
    return describe_accelerator(accelerator, catalog)
