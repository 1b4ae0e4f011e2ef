"""Extracts the `--columns` flags that a message advises, as a shell and absl would parse them."""

import csv
import re
import shlex


def parse_advised_columns(message):
    values = re.findall(r"--columns ('[^']*'|\S+?)[.,]?(?=\s|\Z)", str(message))
    items = [next(csv.reader(shlex.split(value))) for value in values]
    return [dict(item.split("=") for item in pairs) for pairs in items]
