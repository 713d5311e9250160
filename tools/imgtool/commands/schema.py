"""`imgtool schema`: prints the config's JSON schema."""

import json

from imgtool.commands.options import Verbose
from imgtool.config.schema import Config


def schema(verbose: Verbose = False) -> int:
    print(json.dumps(Config.model_json_schema(), indent=2))
    return 0
