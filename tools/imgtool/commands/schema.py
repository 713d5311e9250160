"""The `schema` command."""

import json

from imgtool.commands.options import Verbose


def schema(verbose: Verbose = False) -> int:
    """Print the config's JSON schema."""
    from imgtool.config.schema import Config

    print(json.dumps(Config.model_json_schema(), indent=2))
    return 0
