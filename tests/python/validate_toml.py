"""Reads lists of TOML texts from standard input, and says which fit the schema that is named."""

import json
import sys
import tomllib
from pathlib import Path

from jsonschema import Draft7Validator

schema = json.loads(Path(sys.argv[1]).read_text())
Draft7Validator.check_schema(schema)
validator = Draft7Validator(schema)
lists = json.load(sys.stdin)
print(json.dumps([[validator.is_valid(tomllib.loads(text)) for text in texts] for texts in lists]))
