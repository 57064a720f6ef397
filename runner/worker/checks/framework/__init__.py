"""The check `framework`. Each framework has a module here with a function `verify`, imported only if it is needed."""

from importlib import import_module

from runner.core.contract import Context, Failure, Skip, Values, check
from runner.machine.packages import installed_version

# For each name that a suite may give, this has the name of the distribution, and what to tell the user to install.
DISTRIBUTIONS = {
    "mlx": ("mlx", "mlx (on Linux: 'mlx[cpu]')"),
    "max": ("max", "max"),
    "snowflake": ("snowflake-ml-python", "snowflake-ml-python"),
}


@check("framework")
def framework(ctx: Context, *, framework: str, required: bool, compute: bool) -> Values:
    """Checks that a framework other than torch works. If it is absent and not `required`, the case is skipped."""
    name, install = DISTRIBUTIONS[framework]
    version = installed_version(name)  # An import would prove nothing, since any folder named `max` can be imported.
    if version is None and required:
        raise Failure(f"{name} is required, but is not installed: pip install {install}")
    if version is None:
        raise Skip(f"not applicable: {name} is not installed", applicable=False)
    ctx.report(version=version)
    verify = import_module(f"{__name__}.{framework}").verify
    try:
        return dict(verify(ctx, compute))
    except Exception as error:
        raise Failure(f"{name} {version} is installed but broken: {type(error).__name__}: {error}") from error
