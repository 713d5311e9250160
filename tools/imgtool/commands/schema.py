"""`imgtool schema`: prints the config's JSON schema."""

import json

from imgtool.commands import flags
from imgtool.config.schema import Config


def schema(verbose: flags.Verbose = False) -> int:
    print(json.dumps(Config.model_json_schema(), indent=2))
    return 0
